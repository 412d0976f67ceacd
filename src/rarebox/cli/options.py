"""Kinds of option that several commands share."""

from typing import Annotated

from cyclopts import Parameter

Several = Parameter(consume_multiple=True, negative=(), json_list=False)
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Overwrite = Annotated[Flag, Parameter(help="Replace Rarebox's earlier output at --out, once the new one is complete.")]
