"""Setting up a prompt's replies: a request for each, with what stops it, steers it and parses its text."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from jaxllm.errors import JaxLLMError
from jaxllm.inference.beams import BeamSearch
from jaxllm.inference.constraints import Constraint
from jaxllm.inference.options import BEAM_CANDIDATES, SamplingOptions
from jaxllm.inference.request import Request
from jaxllm.inference.seeds import noise_seed
from jaxllm.inference.steering import Steering, steers_throughout
from jaxllm.media.layout import Shown
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_reader import ReplyReader
from jaxllm.text.tokenizer import NO_TOKENIZER

if TYPE_CHECKING:
    from jaxllm.inference.intake import Intake

PLAIN_TEXT = ReplyForm()


class Encoded(NamedTuple):
    """A prompt that has been checked, and what its reply may hold."""

    shown: Shown
    form: ReplyForm = PLAIN_TEXT
    cache_scope: int = 0  # 63 bits. Prefixes and compiled grammars are shared only within one scope.


def requests_for(intake: "Intake", prompt: Encoded, options: SamplingOptions, *, scored: bool) -> Request:
    """Gives the first request, which holds the others."""
    shown, tokenizer = prompt.shown, intake.tokenizer
    limit = min(options.max_new_tokens, intake.max_length - len(shown.ids))
    form, stop_ids, constraint = check_options(intake, prompt.form, options, prompt.cache_scope)
    fewest = options.min_new_tokens or min(max(intake.defaults.min_length - len(shown.ids), 0), limit)
    options = options.model_copy(update={"stop": _stop_strings(intake, form, options), "min_new_tokens": fewest})
    rules = intake.defaults.rules
    if form.banned_token:
        banned = intake.need_tokenizer().codec.whole_tokens[form.banned_token]
        rules = replace(rules, bad_words=(*rules.bad_words, (banned,)))
    is_steered = constraint or (rules and limit) or fewest or steers_throughout(options)

    is_free = not (options.is_constrained or form.must_call)  # but for the calls that it opens

    def reader(seed: int) -> ReplyReader | None:
        if not tokenizer:
            return None
        skips = form.hides_special_tokens if options.skip_special_tokens is None else options.skip_special_tokens
        return ReplyReader(
            tokenizer,
            shown.ids,
            form,
            stop=options.stop,
            min_tokens=fewest,
            skip_special_tokens=skips,
            id_seed=(seed, shown.ids),
        )

    def request(choice: int) -> Request:
        # Far apart, so that one prompt's second reply is not the first reply of the next seed.
        seed = noise_seed(((options.seed or 0) + (choice << 48)) % 2**64, shown)
        text, steering = reader(seed), None
        if is_steered:
            whole, calls = (None, constraint) if is_free else (constraint and constraint.fork(), None)
            steering = Steering(options, stop_ids, whole, rules, shown.ids, calls=calls)
            steering.open_call(text.opened_call if text else None)
        own = options.model_copy(update={"seed": seed})
        return Request(
            shown, own, limit, stop_ids, text, scored=scored, cache_scope=prompt.cache_scope, steering=steering
        )

    requests = list(map(request, range(options.rows)))
    requests[0].others = requests[1:]
    if options.num_beams > 1:
        search = BeamSearch(requests, reader(0) if options.stop or form.tools else None)
        for lane in requests:
            lane.search = search
    return requests[0]


def check_options(
    intake: "Intake", form: ReplyForm, options: SamplingOptions, cache_scope: int = 0
) -> tuple[ReplyForm, frozenset[int], Constraint | None]:
    """Refuses what this model cannot do. Gives the form of the reply under these options, its stop ids and grammar."""
    stop_ids = stop_ids_for(intake, form, options)
    _check_limits(intake, options, stop_ids)
    form = replace(form, is_verbatim=options.json_schema is not None)
    # Given the choice, a model that does not usually think could put off a constrained answer for ever.
    if (options.is_constrained or form.must_call) and not (form.starts_in_thought or form.may_think):
        form = replace(form, thought_format=None)
    if not (options.is_constrained or form.tools):
        return form, stop_ids, None
    if intake.constraints is None:
        raise JaxLLMError(f"A schema or a regex needs a tokenizer, and this model {NO_TOKENIZER}.")
    return form, stop_ids, intake.constraints.start(form, options, cache_scope)


def stop_ids_for(intake: "Intake", form: ReplyForm, options: SamplingOptions) -> frozenset[int]:
    if options.ignore_eos:
        return frozenset(options.stop_token_ids)
    # A checkpoint's configs do not always list the tokens with which a model ends its turn or waits for its tools.
    ends = map(intake.need_tokenizer().codec.whole_tokens.get, form.ends) if form.ends else ()
    return intake.defaults.stop_ids.union(options.stop_token_ids, (id_ for id_ in ends if id_ is not None))


def _stop_strings(intake: "Intake", form: ReplyForm, options: SamplingOptions) -> tuple[str, ...]:
    """JSON ends where it is whole, and a cut would leave it broken. A regex is cut only by the user's own."""
    if options.json_schema is not None or form.must_call:
        return ()
    if options.regex is not None:
        return tuple(x for x in options.stop if x not in intake.defaults.options.stop)
    return (*options.stop, form.turn_end_text) if form.turn_end_text and not options.ignore_eos else options.stop


def _check_limits(intake: "Intake", options: SamplingOptions, stop_ids: frozenset[int]) -> None:
    if options.max_new_tokens and (unmet := intake.defaults.unmet):
        raise JaxLLMError(
            f"generation_config.json sets {unmet[0]}, which jaxllm cannot apply. Delete that key to go without it."
        )
    if options.stop and not intake.tokenizer:
        raise JaxLLMError(f"Stop strings need a tokenizer, and this model {NO_TOKENIZER}.")
    size = min(intake.spec.vocab_size, intake.tokenizer.vocab_size if intake.tokenizer else intake.spec.vocab_size)
    for name, ids in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
        if max(ids, default=0) >= size:
            raise JaxLLMError(f"{name} has the id {max(ids)}, and the vocabulary has {size} ids, from 0.")
    beams = options.num_beams
    if beams > intake.slots:
        raise JaxLLMError(f"num_beams is {beams}, and max_batch_size is {intake.slots}. Raise max_batch_size.")
    if beams > 1 and beams + len(stop_ids) > BEAM_CANDIDATES:
        raise JaxLLMError(f"num_beams plus the number of stop ids, {len(stop_ids)}, must be at most {BEAM_CANDIDATES}.")
