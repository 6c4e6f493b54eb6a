"""DeepSeek V3 and R1 put the arguments in a fenced block, and V3.1 right after the name."""

from dataclasses import replace

from batonserve.router.text.tool_syntax.json_calls import NamedJsonCalls

DEEPSEEK_V31 = NamedJsonCalls(
    name="deepseek_v31",
    openers={"<｜tool▁calls▁begin｜>": ""},
    before_name="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    separator="",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
