"""Help that names each argument as its metavar does, without braces and Python types."""

import re
from typing import Any

from typer.core import TyperArgument, TyperCommand


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (part for part in self.params if isinstance(part, TyperArgument))
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]

    def get_help(self, ctx: Any) -> str:
        types = r" <(list\[\w+\]|path|str)>"
        return re.sub(types, lambda found: " " * len(found[0]), super().get_help(ctx))
