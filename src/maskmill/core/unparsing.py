"""Writing a syntax tree as the same text on every supported Python.

A plug-in's text is hashed into its runs' names. From 3.12 on, `ast.unparse` picks other quotes for
an f-string, so changing Python would train every such run again. We keep the quotes of 3.11.
"""

import ast
import sys

_QUOTES = ("'", '"', '"""', "'''")


def _escaped(text: str) -> str:
    return "".join(
        char if char.isprintable() and char != "\\" else char.encode("unicode_escape").decode()
        for char in text
    )


def _piece(node: ast.expr) -> str:
    """Return the text of one piece of an f-string: literal text, or a field in braces."""
    if isinstance(node, ast.Constant):
        return _escaped(str(node.value)).replace("{", "{{").replace("}", "}}")
    assert isinstance(node, ast.FormattedValue)
    field = with_stable_quotes(node.value)
    if isinstance(node.value, ast.IfExp | ast.Lambda):
        field = f"({field})"
    if field.startswith("{"):
        field = f" {field}"
    if node.conversion != -1:
        field += f"!{chr(node.conversion)}"
    if isinstance(node.format_spec, ast.JoinedStr):
        field += ":" + "".join(map(_piece, node.format_spec.values))
    return f"{{{field}}}"


class _FStringsAsText(ast.NodeTransformer):
    """Replace each f-string with a name, which `ast.unparse` writes as it is."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        pieces = [_piece(value) for value in node.values]
        quotes = list(_QUOTES)
        for number, piece in enumerate(pieces):
            quotes = [quote for quote in quotes if quote not in piece]
            # Text that ends in a quote mark would run into a closing triple quote of its kind.
            quotes.sort(key=lambda quote: piece.endswith(quote[0]))
            if not quotes:  # Only Python 3.12 and later can read such a string.
                return node
            if piece.endswith(quotes[0][0]):
                pieces[number] = f"{piece[:-1]}\\{piece[-1]}"
        return ast.Name(f"f{quotes[0]}{''.join(pieces)}{quotes[0]}")


def with_stable_quotes(tree: ast.AST) -> str:
    """Return the code of `tree`, with f-strings quoted as Python 3.11 does. This edits `tree`."""
    return ast.unparse(_FStringsAsText().visit(tree))


def unparse(tree: ast.AST) -> str:
    return with_stable_quotes(tree) if sys.version_info >= (3, 12) else ast.unparse(tree)
