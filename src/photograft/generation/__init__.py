"""Copy-paste dataset synthesis: items composited onto bases, with exact labels of their visible pixels."""
