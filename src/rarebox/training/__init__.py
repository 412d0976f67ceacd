"""Everything that changes a detector's weights."""
