"""What the operator can set. Each room has a section."""
