"""From images and trained networks to masks, placements and compositing parameters."""
