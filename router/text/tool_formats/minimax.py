"""`<invoke name="name"><parameter name="key">value</parameter></invoke>`: MiniMax-M2."""

from batonserve.router.text.tool_syntax.listed_calls import TaggedCalls

MINIMAX_M2 = TaggedCalls(
    name="minimax_m2",
    openers={"<minimax:tool_call>": "\n"},
    before_name='<invoke name="',
    after_name='">\n',
    before_key='<parameter name="',
    after_key='">',
    after_value="</parameter>\n",
    after_arguments="</invoke>\n",
    separator="",
    closer="</minimax:tool_call>",
    signs=("<minimax:tool_call>", "<invoke name="),
)
