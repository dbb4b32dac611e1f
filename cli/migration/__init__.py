"""What a move from another tool involves, for `migrate plan` and `doctor`."""
