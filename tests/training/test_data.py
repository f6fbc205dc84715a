import json
import re
from collections import Counter

import numpy as np
import pytest
import tokenizers

from specjax.checkpoints import Tokenizer
from specjax.prompts import Row
from specjax.training.config import DataFile
from specjax.training.data import FileStores, tokenize_file
from specjax.training.networks import frequent_tokens
from specjax.training.packing import Corpus, Source, best_fit
from specjax.training.rows import RowEncoder
from specjax.training.store import Document, TokenStore, writing

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ opening }}{% endif %}"
)
# As Qwen3's template does, this one drops the reasoning of all turns but the last.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('|')[-1] }}</s>\n{% endfor %}"
)


def make_tokenizer(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return Tokenizer(backend, chat_templates={"default": template})


TOKENIZER = make_tokenizer(CHATML)
ENCODER = RowEncoder(TOKENIZER, 258, {"opening": "!"})


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def supervised_text(data, template=CHATML):
    tokenizer = make_tokenizer(template)
    (token_ids, mask), is_prompt = RowEncoder(tokenizer, 258, {}).encode(Row(data, "here"))
    assert not is_prompt
    return tokenizer.decode(token_ids[mask], skip_special_tokens=False)


def test_the_mask_covers_each_answer_and_its_end_token():
    messages = chat("assistant", " assistant ", "é?", "日本 🙂")
    assert supervised_text({"messages": messages}) == "assistant</s>日本 🙂</s>"


def test_a_template_that_rewrites_earlier_turns():
    messages = chat("a", "hmm|one", "b", "well|two")
    assert supervised_text({"messages": messages}, FORGETFUL) == "one</s>well|two</s>"


def test_sharegpt():
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]
    assert supervised_text({"conversations": turns}) == "hello</s>"


@pytest.mark.parametrize(
    "data",
    [{key: "hi"} for key in ("prompt", "question", "instruction", "text")]
    + [{"turns": ["hi", "more"]}, {"messages": chat("hi")}],
)
def test_prompts_go_through_the_template_with_its_kwargs(data):
    document, is_prompt = ENCODER.encode(Row(data, "here"))
    assert is_prompt
    assert TOKENIZER.decode(document.token_ids, False) == "<s>user\nhi</s>\n<s>assistant\n!"


def test_regenerating_drops_only_the_last_answer():
    document, is_prompt = ENCODER.encode(Row({"messages": chat(*"wxyz")}, "here"), regenerate=True)
    text = TOKENIZER.decode(document.token_ids)
    assert is_prompt and "x" in text and "z" not in text


def tokenize(tmp_path, rows, limit=8, **settings):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(("\ufeff" + "\r\n".join(map(json.dumps, rows))).encode())
    stores = FileStores(*(tmp_path / name for name in FileStores._fields))
    tokenize_file(DataFile(path=path, **settings), ENCODER, limit, stores)
    return TokenStore(stores.documents), TokenStore(stores.prompts)


def test_long_rows_are_cut_and_rows_without_an_answer_skipped(tmp_path, capsys):
    rows = [
        {"input_ids": list(range(12)), "loss_mask": [0] * 6 + [1] * 6},
        {"input_ids": list(range(12)), "loss_mask": [0] * 9 + [1] * 3},
        {"prompt": [5, 6]},
        {"prompt": [5] * 8},
        {"unread": 1},
    ]
    documents, prompts = tokenize(tmp_path, rows, answers=2, max_rows=4)
    assert (len(documents), len(prompts)) == (1, 2)
    assert documents[0].token_ids.tolist() == list(range(8))
    assert documents[0].loss_mask.tolist() == [False] * 6 + [True] * 2
    said = capsys.readouterr().err
    assert "Skipped 2 of 4 rows" in said
    assert re.search(r"Cut 1 of 4 rows to 8 tokens .* 4 supervised tokens\. .*line 1\.", said)


def test_all_bad_rows_are_listed_at_once(tmp_path):
    with pytest.raises(
        ValueError, match=r"(?s)3 rows cannot be used.*line 1: .*line 3: .*line 4: "
    ):
        tokenize(tmp_path, [{"words": "hi"}, {"prompt": [1]}, {"prompt": [999]}, 7])


def test_a_store_that_was_cut_short_does_not_exist(tmp_path):
    make_store(path := tmp_path / "a", [[7, 8, 9]])
    assert TokenStore.exists(path)
    path.write_bytes(path.read_bytes()[:-4])
    assert not TokenStore.exists(path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2], "loss_mask": [1]}, "must match"),
        ({"input_ids": [1, 2]}, "`loss_mask` must be"),
        ({"input_ids": [1, 2], "loss_mask": [0, -100]}, "`loss_mask` must be"),
        ({"input_ids": [1, 258], "loss_mask": [1, 1]}, "vocabulary is 0 to 257"),
        ({"input_ids": [1, 2.5], "loss_mask": [1, 1]}, "list of integers"),
        ({"messages": chat("a", "\ud800")}, "valid Unicode"),
        ({"words": "hi"}, "no prompt"),
    ],
)
def test_a_bad_row_is_named_and_leaves_no_store(tmp_path, row, message):
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line 2: .*{message}"):
        tokenize(tmp_path, [{"prompt": [1]}, row])
    assert not TokenStore.exists(tmp_path / "documents")


def test_data_without_a_supervised_token_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"rows\.jsonl: every row has no supervised token"):
        tokenize(tmp_path, [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 0]}])


def make_store(path, documents):
    with writing(path) as store:
        for token_ids in documents:
            store.add(Document(np.array(token_ids), np.arange(len(token_ids)) > 0))
    return TokenStore(path)


def test_packing_is_tight_and_loses_nothing():
    lengths = np.random.default_rng(0).integers(1, 300, 2000)
    groups = best_fit(lengths, 512)
    assert sorted(index for group in groups for index in group) == list(range(2000))
    assert max(lengths[group].sum() for group in groups) <= 512
    assert lengths.sum() / (512 * len(groups)) > 0.99


def test_packed_documents_keep_their_own_positions(tmp_path):
    corpus = Corpus([Source(make_store(tmp_path / "a", [[7, 8, 9], [4, 5]]), 1)], 8, 0, seed=0)
    packed = corpus.read(corpus.pack_at(0))
    assert packed.token_ids.tolist() == [7, 8, 9, 4, 5, 0, 0, 0]
    assert packed.positions.tolist() == [0, 1, 2, 0, 1, 0, 0, 0]
    assert packed.document_ids.tolist() == [0, 0, 0, 1, 1, -1, -1, -1]
    assert packed.loss_mask.tolist() == [0, 1, 1, 0, 1, 0, 0, 0]


def test_weights_decide_how_often_a_document_is_met(tmp_path):
    store = make_store(tmp_path / "a", [[1] * 8] * 10)
    corpus = Corpus([Source(store, 3), Source(store, 0.25), Source(store, 1)], 8, 0, seed=0)
    met = Counter(member for position in range(340) for member in corpus.pack_at(position))
    for source, expected in enumerate([24, 2, 8]):
        assert all(abs(met[source, index] - expected) <= 1 for index in range(10))


def test_answers_to_one_prompt_are_held_out_together(tmp_path):
    store = make_store(tmp_path / "a", [[1] * 8] * 30)
    corpus = Corpus([Source(store, 1, copies=3)], 8, held_out=0.2, seed=0)
    held_out = {index // 3 for pack in corpus.evaluation_packs() for _, index in pack}
    trained = {index // 3 for position in range(48) for _, index in corpus.pack_at(position)}
    assert len(held_out) == 2 and trained == set(range(10)) - held_out


def test_the_reduced_vocabulary_counts_supervised_tokens(tmp_path):
    store = make_store(tmp_path / "a", [[9, 7, 7, 5], [9, 6, 8, 8]])
    corpus = Corpus([Source(store, 1)], 8, 0, seed=0)
    assert frequent_tokens(corpus, 3, 10).tolist() == [5, 7, 8]
    assert frequent_tokens(corpus, 6, 10).tolist() == [0, 1, 5, 6, 7, 8]


def test_fields_that_training_does_not_use_are_named(tmp_path, capsys):
    tokenize(tmp_path, [{"id": 1, "prompt": [5, 6], "output": "x", "temperature": 2}])
    assert "these fields of rows.jsonl: output, temperature." in capsys.readouterr().err
