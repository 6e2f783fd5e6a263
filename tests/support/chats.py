"""Chat templates of the kinds that checkpoints have, and shorthand for messages."""

from tests.support.checkpoints import edit_json
from tests.support.tokenizers import write_kind

GENERATION = "{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<|call>{{ c.function.name }}{{ c.function.arguments | tojson }}<call|>"
    "{% endfor %}"
)
TEMPLATES = {
    # Each prompt is a prefix of the finished chat.
    "stable": "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}" + CALLS + "<turn|>\n{% endfor %}" + GENERATION,
    # As Gemma 4's: a result lies inside the model's turn, thoughts are dropped, and the prompt holds an empty one.
    "gemma": "{{ '<|turn>system\nthink<turn|>\n' if enable_thinking }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ m.content }}<result|>{% else %}"
    "{% if not loop.previtem or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}" + CALLS + ""
    "{{ m.content.split('<thought|>')[-1] | trim if m.role == 'assistant' else m.content }}"
    "{{ '<|result>' if m.tool_calls else '<turn|>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{{ '<|thought><thought|>' if not enable_thinking }}{% endif %}",
    # As Qwen3's: only the last answer keeps its thought.
    "qwen": "{% for m in messages %}<|turn>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
    "<|thought>{{ m.reasoning_content or '' }}<thought|>{% endif %}{{ m.content }}"
    + CALLS
    + "<turn|>\n{% endfor %}"
    + GENERATION,
    # As PLaMo's: nothing closes a turn.
    "open": "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}" + CALLS + "{% endfor %}" + GENERATION,
    "plain": "{% for m in messages %}{{ m.role }}: {{ m.content }}" + CALLS + "{{ '\\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}",
    "marker": "{% for m in messages %}{{ m.role }}:\n{{ m.content }}" + CALLS + "{{ '\\n### End\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}",
}
TOKENS = ["<eos>", "<|turn>", "<turn|>", "<|thought>", "<thought|>", "<|call>", "<call|>", "<|result>", "<result|>"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def write_chat_tokenizer(folder, template="stable", kind="byte_level"):
    """Its special tokens are in tokenizer_config.json alone, as a fine-tune may leave them."""
    from jaxllm import load_tokenizer

    folder.mkdir(exist_ok=True)
    first = load_tokenizer(write_kind(folder, kind)).vocab_size
    added = {id_: {"content": text, "special": True} for id_, text in enumerate(TOKENS, first)}
    config = {"added_tokens_decoder": added, "eos_token": "<eos>", "chat_template": TEMPLATES.get(template, template)}
    edit_json(folder / "tokenizer_config.json", **config)
    return folder


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def numbered_chats(count):
    """Records of one to three turns, whose questions are the record's number."""
    return [
        {"messages": [x for turn in range(1 + number % 3) for x in (user(str(number)), assistant(str(turn)))]}
        for number in range(count)
    ]


def call(arguments, name="weather"):
    return assistant(
        None, tool_calls=[{"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}]
    )


def result(content):
    return {"role": "tool", "tool_call_id": "c1", "content": content}
