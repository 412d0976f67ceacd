"""The largest inputs that are read. Anything larger is refused before it is parsed or decoded."""

MEGABYTE = 10**6

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
MAX_IMAGE_BYTES = 2000 * MEGABYTE
MAX_JSON_BYTES = 2000 * MEGABYTE  # LVIS's training file is about half of this
MAX_XML_BYTES = 500 * MEGABYTE
MAX_TEXT_BYTES = 200 * MEGABYTE
MAX_YAML_BYTES = 2 * MEGABYTE
MAX_FILES = 5_000_000  # under one folder
