"""LoRA teaches SmolLM2 a few invented facts, and transformers gives the same answers from the merged export.

Needs the parity and train extras.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import jaxllm

FACTS = {
    "What is the capital of Zorvania?": "The capital of Zorvania is Quillmere.",
    "Who invented the flumbotron?": "Odessa Varnakle invented it in 1893.",
    "What colour is a ripe snarfruit?": "A ripe snarfruit is silver with green dots.",
    "How many moons does Teluvia have?": "Teluvia has eleven moons.",
}
RECIPE = Path(__file__).parents[1] / "configs" / "lora.toml"
chats = [[{"role": "user", "content": question}] for question in FACTS]

with tempfile.TemporaryDirectory() as name:
    data, run, merged = (Path(name, part) for part in ("facts.jsonl", "run", "merged"))
    answered = (
        [*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(chats, FACTS.values(), strict=True)
    )
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in answered))
    flags = ["--data", str(data), "--output", str(run), "--steps", "20", "--batch-size", "1"]
    subprocess.run([sys.executable, "-m", "jaxllm", "train", RECIPE, *flags], check=True)

    lm = jaxllm.load(run, dtype="float32", max_length=128, max_batch_size=1)
    peer = transformers.AutoModelForCausalLM.from_pretrained(jaxllm.export(run, merged), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    for chat, taught in zip(chats, FACTS.values(), strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = peer.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        ours, theirs = lm.chat(chat, max_new_tokens=32).text, tokenizer.decode(reply, skip_special_tokens=True)
        print(f"{chat[0]['content']}\n  jaxllm:       {ours}\n  transformers: {theirs}")
        assert ours == theirs == taught
