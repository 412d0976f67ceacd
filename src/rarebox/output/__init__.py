"""Pictures, pages and exported models."""
