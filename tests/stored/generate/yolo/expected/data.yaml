train: images/train
val: images/val
names:
- "hook"
- "wedge"
