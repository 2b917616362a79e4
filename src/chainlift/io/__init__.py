"""File formats, column type inference and the `Table` type."""
