"""`<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`. GLM-4.5 puts each on a line."""

from dataclasses import replace

from batonserve.router.text.tool_syntax.listed_calls import TaggedCalls

GLM_47 = TaggedCalls(
    name="glm47",
    openers={"<tool_call>": ""},
    after_name="",
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    after_value="</arg_value>",
    closer="</tool_call>",
    signs=("<tool_call>", "<arg_key>"),
)
GLM_45 = replace(
    GLM_47, name="glm45", after_name="\n", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n", gap="\n"
)
