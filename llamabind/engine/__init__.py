"""`Engine`. docs/architecture.md says which thread runs each part."""
