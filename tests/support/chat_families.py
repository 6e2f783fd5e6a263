"""A chat template in each family's manner, with the limits and the faults of the published ones."""

import re
from typing import NamedTuple

from jaxllm import load_tokenizer
from jaxllm.checkpoints.opening import open_source
from jaxllm.requests.prepare import RequestBuilder
from tests.support.checkpoints import edit_json, write_plamo

VOCABULARY = 320
_SPLIT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)
_CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Call in <tool_call></tool_call>.<|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>{% else %}<|im_start|>{{ m.role }}\n"
    "THOUGHT{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nSWITCH{% endif %}"
)
_QWEN = (
    _CHATML.replace("CALL", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
    .replace("THOUGHT", "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}")
    .replace("SWITCH", "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}")
)
_CODER = re.sub("THOUGHT|SWITCH", "", _CHATML).replace(
    "CALL",
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
# A result lies in the model's turn, and has the name of the last call with its id. Text follows the results.
_GEMMA = (
    "{% macro value(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    "{% macro fields(own) %}{% for k, p in (own.properties or {}).items() %}{{ k }}:{{ p.type }}{{ '?' if p.nullable }}"
    "{{ p.enum if p.type == 'string' }}({{ fields(p) }}{{ fields(p['items'] or {}) }}){% endfor %}{% endmacro %}"
    + _SPLIT_SYSTEM
    + "{% if system or tools or enable_thinking %}<|turn>system\n{{ '<|think|>' if enable_thinking }}{{ system }}"
    "{% for t in tools or [] %}{{ t.function.name }}:{{ t.function.description }}"
    "{{ fields(t.function.parameters or {}) }}{% endfor %}<turn|>\n{% endif %}"
    "{% set s = namespace(role='', waits=false, name='', on=false) %}"
    "{% for m in rest %}{% if m.role != 'tool' %}{% set s.waits = false %}"
    "{% if not (m.role == 'assistant' == s.role) %}<|turn>{{ m.role }}\n{% endif %}{% set s.role = m.role %}"
    "{{ '<|channel>thought\n' ~ m.reasoning ~ '<channel|>' if m.reasoning and m.tool_calls }}"
    "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}"
    "<tool_call|>{% set s.waits = true %}{% endfor %}{% set s.on = s.waits %}"
    "{% for r in rest[loop.index:] %}{% set s.on = s.on and r.role == 'tool' %}{% if s.on %}"
    "{% for c in m.tool_calls if c.get('id') == r.get('tool_call_id') %}{% set s.name = c.function.name %}{% endfor %}"
    "<|tool_response>response:{{ s.name }}{{ value(r.content) }}<tool_response|>{% endif %}{% endfor %}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|image|>' }}{% endfor %}{% endif %}"
    "{{ '<turn|>\n' if m.content or not s.waits }}{{ '<|tool_response>' if s.waits and loop.last }}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not s.waits %}<|turn>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
# It has one call to a message, and drops the text beside it once an answer follows.
_HARMONY = (
    _SPLIT_SYSTEM + "<|start|>system<|message|>{{ reasoning_effort or 'medium' }} {{ system }}"
    "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}"
    "{% for k, p in ((t.function.parameters or {}).properties or {}).items() %}{{ k }}:{{ p.type }}"
    "{{ '=' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}<|end|>"
    "{% set s = namespace(name='') %}{% for m in rest %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ s.name }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.tool_calls %}{{ raise_exception('Content or thinking.') if m.content and m.thinking }}"
    "{% set answers = rest[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list %}"
    "{% if (m.content or m.thinking) and not answers %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}{% set s.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# With tools, it takes any first message for the user's.
_LLAMA = (
    _SPLIT_SYSTEM + "<|head|>system\n{{ system }}<|eot_id|>{% for m in rest %}"
    "{% if tools and loop.first %}<|head|>user\n{{ tools | tojson }}{{ m.content }}"
    "{% elif m.tool_calls %}{{ raise_exception('One call at a time.') if m.tool_calls | length > 1 }}"
    "<|head|>assistant\n{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments}"
    " | tojson }}{% elif m.role == 'tool' %}<|head|>ipython\n{{ m.content | tojson }}"
    "{% else %}<|head|>{{ m.role }}\n{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
    "{{ '<|head|>assistant\n' if add_generation_prompt }}"
)
_ALTERNATING = (
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Roles must alternate.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
_MISTRAL = (
    _SPLIT_SYSTEM + _ALTERNATING + "{% set last = rest | selectattr('role', '==', 'user') | list | last %}"
    "{% for m in rest %}{% if m.role == 'user' %}{{ '[TOOLS]' ~ tools | tojson if tools and m == last }}"
    "[INST]{{ system ~ '\n\n' if system and loop.last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{{ raise_exception('An id has 9 characters.') if (c.id or '') | length != 9 }}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}{{ raise_exception('An id has 9 characters.') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]{% else %}{{ m.content }}</s>{% endif %}"
    "{% endfor %}"
)
# It has no place for tools, gathers every system message at the top, and opens a turn only after the user's.
_DEEPSEEK = (
    "{{ messages | selectattr('role', '==', 'system') | join('\n\n', 'content') }}"
    "{% set turns = messages | rejectattr('role', '==', 'system') | list %}{% for m in turns %}"
    "{% if m.role == 'user' %}<｜User｜>{{ m.content }}{% elif m.role == 'tool' %}"
    "<｜tool▁output▁begin｜>{{ m.content + '' }}<｜tool▁output▁end｜>{% else %}"
    "{{ '<｜Assistant｜></think>' if loop.previtem and loop.previtem.role == 'user' }}"
    "{% if HAS_CALLS %}{{ m.content or '' }}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}"
    "<｜tool▁call▁begin｜>CALL<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% else %}{{ m.content }}{% endif %}"
    "<｜eos｜>{% endif %}{% endfor %}{% if add_generation_prompt and turns and turns[-1].role == 'user' %}"
    "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}"
)
_V3_CALL = "function<｜tool▁sep｜>{{ c.function.name }}\n```json\n{{ c.function.arguments + '' }}\n```"
_V31_CALL = "{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments + '' }}"
_PLAMO = re.sub(
    r"(begin|end)\((\w+)\)",
    r"<|plamo:\1_\2:plamo|>",
    "{% if tools %}<|plamo:tag|>tools<|plamo:msg|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|plamo:tag|>{{ m.role }}<|plamo:msg|>"
    "{% if m.reasoning_content %}begin(think){{ m.reasoning_content }}end(think){% endif %}{{ m.content }}"
    "{% if m.tool_calls %}begin(tool_requests){% for c in m.tool_calls %}begin(tool_request)"
    "begin(tool_name){{ c.function.name }}end(tool_name)begin(tool_arguments)<|plamo:constrain|>json<|plamo:msg|>"
    "{{ c.function.arguments | tojson }}end(tool_arguments)end(tool_request){% endfor %}end(tool_requests){% endif %}"
    "{% endfor %}<|plamo:tag|>{{ 'assistant<|plamo:msg|>' if add_generation_prompt }}",
)
_TRANSLATE = (
    "{{ raise_exception('End with a text.') if messages | length is even or not add_generation_prompt }}"
    "{{ raise_exception('target_lang is required.') if not target_lang }}{% for m in messages %}"
    "<|plamo:tag|>{{ 'input' if m.role == 'user' else target_lang }}<|plamo:msg|>{{ m.content }}{% endfor %}"
    "<|plamo:tag|>{{ target_lang }}<|plamo:msg|>"
)
_GEMMA_3 = (
    _SPLIT_SYSTEM
    + _ALTERNATING
    + "{% for m in rest %}<|turn>{{ m.role }}\n{{ system ~ '\n\n' if system and loop.first }}"
    "{{ m.content }}<turn|>\n{% endfor %}{{ '<|turn>assistant\n' if add_generation_prompt }}"
)


class Family(NamedTuple):
    template: str
    special: str
    plain: str = ""  # added tokens that are not special
    closer: str = ""  # of a turn


_QWEN_TOKENS = ("<|im_start|> <|im_end|>", "<think> </think> <tool_call> </tool_call>", "<|im_end|>")
_DEEPSEEK_TOKENS = (
    "<｜eos｜> <｜User｜> <｜Assistant｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜>",
    "<think> </think> <｜tool▁sep｜> "
    + " ".join(f"<｜tool▁{a}▁{b}｜>" for a in ("call", "calls") for b in ("begin", "end")),
    "<｜eos｜>",
)
_PLAMO_TOKENS = "<|plamo:tag|> <|plamo:msg|> <|plamo:constrain|> <|plamo:begin_ <|plamo:end_ :plamo|>"
# By the format of their calls.
FAMILIES = {
    "PLaMo 3": Family(_PLAMO, _PLAMO_TOKENS, closer="<|plamo:tag|>"),
    "Gemma 4": Family(
        _GEMMA,
        "<|turn> <turn|> <|think|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> "
        '<|"|> <|channel> <channel|>',
        closer="<turn|>",
    ),
    "Hermes": Family(_QWEN, *_QWEN_TOKENS),
    "Qwen3-Coder": Family(_CODER, *_QWEN_TOKENS),
    "DeepSeek V3.1": Family(
        _DEEPSEEK.replace("HAS_CALLS", "m.tool_calls").replace("CALL", _V31_CALL), *_DEEPSEEK_TOKENS
    ),
    "DeepSeek V3": Family(
        _DEEPSEEK.replace("HAS_CALLS", "m.content is none").replace("CALL", _V3_CALL), *_DEEPSEEK_TOKENS
    ),
    "Llama 3.1": Family(_LLAMA, "<|head|> <|eot_id|> <|eom_id|> <|python_tag|>", closer="<|eot_id|>"),
    "Mistral": Family(
        _MISTRAL, "</s> [INST] [/INST] [TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]", closer="</s>"
    ),
    "Harmony": Family(
        _HARMONY, "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>", closer="<|return|>"
    ),
}
WITHOUT_TOOLS = {
    "translate": Family(_TRANSLATE, _PLAMO_TOKENS, closer="<|plamo:tag|>"),
    "Gemma 3": Family(_GEMMA_3, "<|turn> <turn|>", closer="<turn|>"),
}


def write_family(folder, name):
    """A random PLaMo 3 with the family's template and tokens. Its configs list none of those as a stop."""
    family = (FAMILIES | WITHOUT_TOOLS)[name]
    tokenizer = load_tokenizer(write_plamo(folder, tokenizer=True, vocab_size=VOCABULARY, max_position_embeddings=4096))
    tokens = [x for x in (*family.special.split(), *family.plain.split()) if x not in tokenizer.codec.whole_tokens]
    added = {
        id_: {"content": x, "special": x in family.special.split()}
        for id_, x in enumerate(tokens, tokenizer.vocab_size)
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "chat_template.jinja").write_text(family.template)
    return folder


def family_builder(folder, name):
    return RequestBuilder.of(open_source(write_family(folder, name)).origin)
