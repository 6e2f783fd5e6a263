"""The arguments that lm-eval hands to our model."""

import subprocess
import sys

import pytest

from jaxllm import load_tokenizer
from jaxllm.spec.models import USUAL_LENGTH
from tests.support.chat_families import write_family
from tests.support.chats import assistant, user
from tests.support.checkpoints import edit_json
from tests.support.models import refused

pytestmark = pytest.mark.peer


@pytest.fixture
def create():
    from jaxllm.harness import JaxLLM

    return JaxLLM.create_from_arg_string


@pytest.mark.parametrize(
    ("arguments", "flag"), [("max_batch_size=3", None), ("batch_size=1,device=cpu", 3), ("max_batch_size=3", 3)]
)
def test_max_batch_size_may_be_an_argument_a_flag_or_both(create, plamo, arguments, flag):
    flags = {"batch_size": 1, "max_batch_size": flag, "device": "cuda:0"}
    assert create(f"pretrained={plamo},mesh=tp=1,{arguments}", flags)._lm.max_batch_size == 3


def test_bad_arguments_are_refused_by_name(create, plamo):
    with refused("max_batch_size is given twice: as 3 in --model_args, and as 4"):
        create(f"pretrained={plamo},max_batch_size=3", {"max_batch_size": 4})
    with refused("parallelize is not known.*mesh"):
        create(f"pretrained={plamo},parallelize=True")
    with refused("pretrained=MODEL"):
        create("dtype=float32")


def test_a_prompt_is_cut_only_to_a_length_that_was_chosen(create, folder):
    edit_json(folder / "config.json", max_position_embeddings=2 * USUAL_LENGTH)
    prompt, arguments = [5] * USUAL_LENGTH, f"pretrained={folder},mesh=tp=1"
    assert create(arguments)._fitted(prompt, 2) == prompt
    with refused("by default. Give a max_length"):
        create(f"{arguments},cache_gib=0.001")._fitted(prompt, 2)
    assert create(f"{arguments},max_length={USUAL_LENGTH}")._fitted(prompt, 2) == prompt[2:]


def test_a_task_is_scored_and_answered_through_the_chat_template(create, tmp_path):
    from lm_eval.api.instance import Instance

    folder, question = write_family(tmp_path, "Hermes"), [user("Q")]
    tokenizer = load_tokenizer(folder)
    said = tokenizer.encode("\n<think>a\n\nb</think>Yes.<|im_end|>", add_special_tokens=False)
    biases = [[said[: at + 1], 100.0 * at] for at in range(1, len(said))]
    edit_json(folder / "generation_config.json", sequence_bias=biases)
    model, silent = (create(f"pretrained={folder},mesh=tp=1,max_length=128{x}") for x in ("", ",enable_thinking=False"))
    assert model.tokenizer_name != silent.tokenizer_name
    prompt = model.apply_chat_template(question)
    assert model.tok_encode(prompt) == tokenizer.encode_chat(question)
    assert silent.apply_chat_template(question) == prompt + "<think>\n\n</think>\n\n"
    assert model.apply_chat_template([*question, assistant("So:")], add_generation_prompt=False) == prompt + "So:"
    assert model.generate_until(
        [Instance("generate_until", {}, (prompt, {"until": ["\n\n"], "max_gen_toks": 32}), 0)]
    ) == ["Yes."]


def test_the_command_ends_in_one_line(plamo, tmp_path):
    (tmp_path / "task.yaml").write_text("task: unused\ndataset_path: json\n")
    flags = ["--model", "jaxllm", "--model_args", f"pretrained={plamo},max_batch_size=3", "--max_batch_size", "4"]
    command = [sys.executable, "-m", "jaxllm.harness", *flags, "--tasks", tmp_path / "task.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: max_batch_size is given twice")


def test_the_command_names_the_missing_extra_in_one_line():
    script = "import runpy, sys; sys.modules['lm_eval'] = None; runpy.run_module('jaxllm.harness', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == 'Error: This needs lm_eval. In the jaxllm checkout, run: pip install ".[eval]"\n'
