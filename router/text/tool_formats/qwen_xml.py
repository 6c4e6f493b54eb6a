"""`<function=name><parameter=key>value</parameter></function>`: Qwen3-Coder, Qwen3.5 and later, and Nemotron 3."""

from batonserve.router.text.tool_syntax.listed_calls import TaggedCalls

QWEN_XML = TaggedCalls(
    name="qwen3_coder",
    openers={"<tool_call>": "\n<function=", "<function=": ""},  # Qwen3-Coder often leaves out the outer tag
    after_name=">\n",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    padding="\n",
    slips=("\n<parameter=", "\n</function>\n</tool_call>"),
    after_arguments="</function>",
    closer="\n</tool_call>",
    gap="\n",
    signs=("<tool_call>", "<function=", "<parameter="),
)
