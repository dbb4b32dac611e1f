"""What the leading replica writes besides Bindings: claims' allocations, new sizes, and evictions."""
