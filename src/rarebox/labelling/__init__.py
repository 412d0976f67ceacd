"""Interactive labelling: a project folder, a model that learns while a person labels, and the page that joins them."""
