"""Compiles a JSON schema into rules of a grammar, whose every sentence is valid and whose every prefix can be finished.

`reader` turns each subschema into `shapes`, `graph` keeps those that an answer can reach and finish, and `writer`
writes them in Lark. llguidance's own `%json` lacks many keywords, and lets some invalid answers through.
"""

from batonserve.router.text.grammar.json_schema.limits import Budget
from batonserve.router.text.grammar.json_schema.rules import ANY_TEXT, Argument, argument_rules, json_rule

__all__ = ["ANY_TEXT", "Argument", "Budget", "argument_rules", "json_rule"]
