"""How each family of chat templates has a model write its thoughts and its tool calls."""

from typing import Literal, NamedTuple

NAME = "NAME"  # stands for the tool's name in a head
ID = "ID"  # stands for the call's id in a tail
QUOTE = '<|"|>'  # around a string in the "quoted" syntax
PARAMETER = ("<parameter=", "</parameter>")  # around a key, ">" and a value in the "tags" syntax
Syntax = Literal["json", "quoted", "tags"]


class ReplyFormat(NamedTuple):
    """Calls are `opening`, `lead`, one or more of a head, the arguments and a tail, and then `closing`.

    A model may leave out any whitespace in these. Of several heads or tails, the first is the usual one.
    """

    opening: str
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    closing: str = ""
    lead: str = ""
    separator: str | None = None  # between calls that share an opening. If it is None, each has its own.
    syntax: Syntax = "json"  # of the arguments
    head_marker: str = ""  # begins a head, and opens a call even if the model has left out `opening`
    may_be_bare: bool = False  # whether calls may begin the reply without their opening
    ends: tuple[str, ...] = ()  # tokens with which the model hands over to the tools
    id_pattern: str = "call_{:.24}"  # makes a call's id of some random digits
    thought: tuple[str, str] | None = None  # the markers around one
    thought_label: str = ""  # a word that usually follows the first of them
    call_ends_thought: bool = False  # or else a call in a thought that goes on is only a draft
    vocabulary_sign: str = ""  # a token that shows this format, even if the template has none of its markers

    @property
    def markers(self) -> tuple[str, ...]:
        """All the fixed text of its thoughts and calls."""
        quote = QUOTE if self.syntax == "quoted" else ""
        texts = (self.opening + self.lead, *self.heads, *self.tails, self.closing, quote, *(self.thought or ()))
        return tuple(filter(None, texts))

    def written(self, name: str, arguments: str) -> str:
        return self.opening + self.lead + self.heads[0].replace(NAME, name) + arguments + self.tails[0] + self.closing


def _begin(name: str) -> str:
    return f"<|plamo:begin_{name}:plamo|>"


def _end(name: str) -> str:
    return f"<|plamo:end_{name}:plamo|>"


_THINK = ("<think>", "</think>")
_PLAMO_HEAD = _begin("tool_request") + _begin("tool_name") + NAME + _end("tool_name") + _begin("tool_arguments")
_DEEPSEEK = ReplyFormat(
    opening="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
    tails=("<｜tool▁call▁end｜>",),
    closing="<｜tool▁calls▁end｜>",
    head_marker="<｜tool▁call▁begin｜>",
    separator="",
    thought=_THINK,
)
# Its replies have a parser and a grammar of their own, which put the channel before or after the tool's name.
HARMONY = ReplyFormat(
    opening="<|channel|>commentary",
    heads=(" to=functions.NAME <|constrain|>json<|message|>",),
    ends=("<|call|>",),
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)
FORMATS = {
    "PLaMo 3": ReplyFormat(
        opening="<|plamo:begin_tool",  # so that any marker of a call leads to the right one
        lead="_requests:plamo|>",
        heads=(_PLAMO_HEAD + "<|plamo:constrain|>json<|plamo:msg|>", _PLAMO_HEAD + "<|plamo:msg|>"),
        tails=(_end("tool_arguments") + _end("tool_request"),),
        closing=_end("tool_requests"),
        separator="",
        thought=(_begin("think"), _end("think")),
        call_ends_thought=True,
        vocabulary_sign="<|plamo:begin_",
    ),
    "Gemma 4": ReplyFormat(
        opening="<|tool_call>",
        heads=("call:NAME",),
        closing="<tool_call|>",
        syntax="quoted",
        ends=("<|tool_response>",),
        thought=("<|channel>", "<channel|>"),
        thought_label="thought",
    ),
    "Hermes": ReplyFormat(
        opening="<tool_call>",
        heads=('\n{"name": "NAME", "arguments": ',),
        tails=("}\n",),
        closing="</tool_call>",
        thought=_THINK,
    ),
    "Qwen3-Coder": ReplyFormat(
        opening="<tool_call>",
        heads=("\n<function=NAME>\n",),
        tails=("</function>\n",),
        closing="</tool_call>",
        syntax="tags",
        head_marker="<function=",
        thought=_THINK,
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3": _DEEPSEEK._replace(
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
        tails=("\n```<｜tool▁call▁end｜>",),
        separator="\n",
    ),
    "Llama 3.1": ReplyFormat(
        opening="<|python_tag|>",
        heads=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
        tails=("}",),
        separator="; ",
        may_be_bare=True,
        ends=("<|eom_id|>",),
    ),
    "Mistral": ReplyFormat(
        opening="[TOOL_CALLS]",
        lead=" [",
        heads=('{"name": "NAME", "arguments": ',),
        tails=("}", ', "id": "ID"}'),
        closing="]",
        separator=", ",
        id_pattern="{:.9}",  # the templates refuse any other length
    ),
    "Harmony": HARMONY,
}
