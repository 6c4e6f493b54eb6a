import pytest
import tokenizers
import transformers
from tiny import SMOL

from batonserve.messages import Output, Record
from batonserve.models.loading.source import find_model
from batonserve.router.text.postprocessor import Answer, Delta
from batonserve.router.text.tokenizer import Tokenizer
from batonserve.sampling_params import SamplingParams
from batonserve.settings import EarlyStop


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(find_model(SMOL, dummy=True).folder, 49152, dummy=False)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """SentencePiece style: spaces are marks on the next piece, and unknown characters fall back to bytes."""
    vocabulary = ["<unk>", "\u2581Say", "\u2581hi", "ok", "EN", "D!x", "?\n", "<0xC4>", "<0x8F>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(vocabulary)}, []))
    kinds = tokenizers.decoders
    core.decoder = kinds.Sequence(
        [kinds.Replace("\u2581", " "), kinds.ByteFallback(), kinds.Fuse(), kinds.Strip(" ", 1)]
    )
    folder = tmp_path_factory.mktemp("pieces")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return Tokenizer(folder, len(vocabulary), dummy=False)


def read(tokenizer, tokens, stop=None, at_once=1, finish="length", **options):
    answer, joined = Answer(tokenizer, Record([1], 1, SamplingParams(stop=stop, **options))), Delta()
    outputs = [Output("", token) for token in tokens]
    outputs[-1].finish = finish
    while not joined.finish:
        joined.absorb(answer.extend(outputs[answer.length :][:at_once]))
    return joined.text, joined.finish, answer.length


@pytest.mark.parametrize("at_once", [1, 2, 99])
def test_wide_characters_cut_anywhere(smol, at_once):
    tokens = smol.encode("鱻龘 🧑🏽‍🚀 ď")
    for cut in range(1, len(tokens) + 1):
        assert read(smol, tokens[:cut], at_once=at_once)[0] == smol.core.decode(tokens[:cut])
    assert b"".join(map(smol.spell, tokens)).decode() == "鱻龘 🧑🏽‍🚀 ď"


@pytest.mark.parametrize("at_once", [1, 99])
@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        ([2, 2], None, (" hi hi", "length", 2)),
        ([3, 4, 5, 3], "END!", ("ok", "stop", 3)),
        ([3, 4], "END!", ("okEN", "length", 2)),
        ([6, 3], "\n", ("?", "stop", 1)),
        ([3, 3], "ok", ("", "stop", 1)),
        ([3, 4, 5], ["x", "kEND"], ("o", "stop", 3)),
        ([7, 8, 3], None, ("ďok", "length", 3)),
        ([7, 8, 8, 3], None, ("ď\ufffdok", "length", 4)),
    ],
)
def test_stops_and_spaces(pieces, tokens, stop, expected, at_once):
    assert read(pieces, tokens, stop, at_once) == expected


def test_min_tokens_puts_off_a_stop_string(pieces):
    assert read(pieces, [3, 3, 3, 3], "ok", min_tokens=2) == ("okok", "stop", 3)


def test_early_stop_counts_certain_tokens_in_a_row(pieces):
    answer = Answer(pieces, Record([1], 1, SamplingParams()), early_stop=EarlyStop(window_size=3))
    delta = answer.extend([Output("", 3, logprob=logprob) for logprob in (0, 0, -0.02, -0.001, 0, 0, 0)])
    assert (answer.length, delta.finish, delta.stop_reason) == (6, "stop", "repetition")


def test_an_end_of_sequence_token_is_counted_and_not_shown(pieces):
    assert read(pieces, [3], finish="stop") == ("", "stop", 1)
