"""Options, parsed and validated once."""
