"""Kinds of option that several commands share."""

from typing import Annotated

from cyclopts import Parameter

Several = Parameter(consume_multiple=True, negative=(), json_list=False)
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
