"""What the networks learn from: photos, rendered people, scenes and augmentation."""
