"""Reading and writing files safely: atomic writes, bounded parsers and the cache folder."""
