"""The optional packages, and what to say when one is missing."""

from importlib.util import find_spec

from rarebox.errors import RareboxError


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    """Refuse `purpose` unless the packages are installed, and name the pip extra that has them."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise RareboxError(f"{purpose} needs the package {missing[0]}: pip install 'rarebox[{extra}]'")
