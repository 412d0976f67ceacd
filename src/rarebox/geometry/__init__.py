"""DiGeo's mathematics, as pure functions."""
