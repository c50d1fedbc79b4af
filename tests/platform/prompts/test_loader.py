import gzip
import io
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from outrider.platform.core.errors import InputError
from outrider.platform.prompts import (
    BUILT_IN,
    Prompt,
    checked_messages,
    fingerprint,
    limits,
    load_prompts,
    sample_prompts,
)
from tests.support.paths import ROOT, SHARED_DATA

DATA = SHARED_DATA

ROWS = [
    {"id": 7, "category": "qa", "prompt": "Is the café “open”, or not?", "max_tokens": 64},
    {"id": 9, "category": "code", "prompt": '  x = "a"; y = 2\n\n  z = 3', "max_tokens": None},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,category,prompt,max_tokens\n7,qa,"Is the café “open”, or not?",64\n9,code,"  x = ""a""; y = 2\n\n  z = 3",\n'
SPREADSHEET = (
    "sep=;\nOur prompts;;;\n;;;\n ID ;Category; Prompt;Max Tokens\n"
    '7,0;qa;Is the café “open”, or not?;6,4E+01\n;;;\n\n9;code;"  x = ""a""; y = 2\n\n  z = 3";\n;;;'
)
TSV = (
    "id\tcategory\tprompt\tmaxTokens\n"
    '7\tqa\tIs the café “open”, or not?\t64.0\n9\tcode\t"  x = ""a""; y = 2\n\n  z = 3"\n'
)
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def as_rows(prompts):
    return [{"id": p.id, "category": p.category, "prompt": p.text, "max_tokens": p.max_tokens} for p in prompts]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(name, content, **options):
        data = content.encode() if isinstance(content, str) else content
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            Path(name).write_bytes(data)
        return load_prompts(name, **options)

    return load


FORMATS = {
    "lines.jsonl": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "pretty.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.json": json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:]),
    "commas.csv": CSV,
    "spreadsheet.CSV": SPREADSHEET,
    "tabs.tsv": TSV,
    "excel-unicode.txt": TSV,
    "table.parquet": parquet(ROWS),
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "commas.csv.gz": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("piped", [False, True])
def test_every_format_gives_the_same_prompts(load, name, piped):
    prompts = load("-" if piped else name, FORMATS[name])
    assert as_rows(prompts) == ROWS
    assert fingerprint(prompts) == fingerprint(load("plain.jsonl", JSONL))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_line_ends_do_not_matter(load, encoding, newline):
    for name, text in [("a.csv", CSV), ("a.jsonl", JSONL)]:
        assert as_rows(load(name, text.replace("\n", newline).encode(encoding))) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Czy możesz pomóc? Zażółć", "cp1250", "1250"),
        ("Почему небо голубое?", "cp1251", "1251"),
        ("Wie groß ist die Fläche von Österreich?", "cp1252", "1252"),
        ("天空为什么是蓝色的", "gbk", "gb"),
    ],
)
def test_one_line_names_an_encoding_that_is_not_utf8(load, caplog, text, encoding, named):
    assert load("a.csv", f"prompt\n{text}\n")[0].text == text and not caplog.messages
    assert load("a.csv", f"prompt\n{text}\n".encode(encoding))[0].text == text
    [message] = caplog.messages
    assert named in message and "--encoding" in message


def test_an_encoding_is_found_far_down_a_file(load):
    text = "Czy możesz pomóc? Zażółć gęślą jaźń"
    assert load("a.txt", ("a" * 300_000 + f"\n{text}").encode("cp1250"))[1].text == text


WESTERN = ["A naïve café", "voilà", "Ångström", "Tromsø", "Hvað er þetta? Ísland", "5 µm", "Acme™ © 2020", "a\xa0b"]


@pytest.mark.parametrize("text", [*WESTERN, "What\u2019s 20°C in €?", "¿Qué hora es?", "Perché è così?"])
def test_a_western_file_with_few_accents_is_not_garbled(load, text):
    found = load("a.csv", f"prompt\nWhy is the sky blue?\n{text}\n".encode("cp1252"))
    assert [prompt.text for prompt in found] == ["Why is the sky blue?", text]


def test_a_given_encoding_decides(load, caplog):
    assert load("a.txt", "naïve".encode("mac_roman"), encoding="mac_roman")[0].text == "naïve" and not caplog.messages
    for name in ("klingon", "zip", "utf\0"):
        with pytest.raises(InputError, match="is not a text encoding"):
            load("a.txt", "a", encoding=name)


def test_a_damaged_row_does_not_garble_the_others(load):
    data = '{"prompt": "zażółć"}\n{"prompt": "ż'.encode()[:-1] + '"}\n{"prompt": "é"}'.encode()
    assert [p.text for p in load("a.jsonl", data, skip_bad_rows=True)] == ["zażółć", "é"]
    data = '{"prompt": "5 € à"}\n{"prompt": "6 €'.encode()[:-1]  # a character that is cut counts once
    assert [p.text for p in load("a.jsonl", data, skip_bad_rows=True)] == ["5 € à"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_may_start_with_a_line_that_has_no_nul(load, encoding):
    texts = ["Привет", *["Why is the sky blue?"] * 3]
    assert [p.text for p in load("a.txt", "\n".join(texts).encode(encoding))] == texts


def test_utf8_needs_no_chardet(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert [p.text for p in load("a.txt", "\ufffd\ufffd\né".encode())] == ["\ufffd\ufffd", "é"]


def test_trailing_commas_and_comments_in_json_are_passed_over(load, caplog):
    text = '// ours\n[\n {"prompt": "a, ] // b",}, // first\n {"turns": ["c\\",}", ], // last\n },\n]'
    assert [p.text for p in load("a.json", text)] == ["a, ] // b", 'c",}']
    assert "3 comment(s)" in caplog.text


def test_a_chat_in_a_column_of_text_is_pointed_out(load, caplog):
    load("a.csv", 'prompt\nHi\n"[{""role"": ""user"", ""content"": ""Hi""}]"\n')
    assert "line 3: 1 prompt(s)" in caplog.text and "`messages`" in caplog.text


@pytest.mark.parametrize("limit", ["4,096", "4.096", "4\xa0096", "4'096"])
def test_a_token_limit_may_have_a_thousands_separator(load, limit):
    assert load("a.csv", f"prompt;max_tokens\na;{limit}\n")[0].max_tokens == 4096
    with pytest.raises(InputError, match="plain digits"):
        load("a.csv", "prompt;max_tokens\na;4.000\n")


def test_two_spellings_of_a_category_are_pointed_out(load, caplog):
    assert [prompt.category for prompt in load("a.csv", "prompt,category\na,qa\nb,QA\n")] == ["qa", "QA"]
    assert "'qa' and 'QA' count as two" in caplog.text


def test_a_cell_may_hold_a_list_as_pandas_writes_it(load):
    chat = [{"role": "user", "content": "Hi"}]
    [prompt] = load("a.csv", 'messages,stop\n"{}","{}"\n'.format(chat, ["a", "b"]))
    assert (prompt.messages, prompt.sampling) == (chat, {"stop": ("a", "b")})
    assert load("a.csv", "turns\n['a' 'b']\n")[0].text == "['a' 'b']"  # which Python would join


@pytest.mark.parametrize(
    ("name", "content", "options", "texts", "said"),
    [
        ("a.txt", "Why?\nTell a joke\nfix,text\nlast,ok", {}, ["Why?", "Tell a joke", "fix,text", "last,ok"], "line 3"),
        ("a.csv", "query,type\nWhy?,question\nHi,chat", {"column": "query"}, ["Why?", "Hi"], ""),
        ("a.csv", "Your name?,prompt\nAl,a", {"column": "prompt"}, ["a"], ""),
        ("a.csv", "Our prompts\nprompt,topic\na,b", {}, ["a"], "1 line(s) of titles"),
        ("a.csv", "Our prompts\nMay\n\nprompt\na", {}, ["a"], "2 line(s) of titles"),
        ("-", "Our prompts\nMade,today\nid,prompt,topic\n1,a,b", {}, ["a"], "2 line(s) of titles"),
        ("a.csv", "```csv\nquestion,answer\na,b\n```\n", {}, ["a"], "the ``` lines"),
        ("a.json", '# ours\n[\n {"prompt": "a"}\n]', {"skip_bad_rows": True}, ["a"], "Skipped 1 bad row"),
        ("a.csv", "prompt\na\nprompt\nb", {}, ["a", "b"], "1 repeat(s) of the header, from line 3"),
    ],
)
def test_no_line_is_left_out_in_silence(load, caplog, name, content, options, texts, said):
    assert [p.text for p in load(name, content, **options)] == texts
    assert said in caplog.text and bool(said) == bool(caplog.text)


BROKEN = {
    "a.jsonl": (
        '{"prompt": "a"}\n{"prompt": "cut\n{"prompt": ""}\n[INFO] restarted\n{"prompt": "b", "x":\n{"prompt": "b"}\n'
        '"role": "user"}]}\n{"prompt": "x", "top_p": 7}\n{"prompt": "c"}\n{"prom',
        [2, 3, 4, 5, 7, 8, 10],
    ),
    "pretty.json": ('{\n "prompt": "a"\n}\n{\n "prompt": x\n}\n{\n "prompt": "b"\n}\n{"prompt": "c"}', [4]),
    "a.csv": ('id,prompt\n1,a\n2,x,y\n3,\n4,b\n5,"x"y\n6,c', [3, 4, 6]),
}


@pytest.mark.parametrize("name", BROKEN)
def test_every_bad_row_is_listed_or_skipped(load, caplog, name):
    content, lines = BROKEN[name]
    with pytest.raises(InputError, match=f"has {len(lines)} bad row.*--skip-bad-rows") as raised:
        load(name, content)
    assert [p.text for p in load(name, content, skip_bad_rows=True)] == ["a", "b", "c"]
    for message in (str(raised.value), caplog.messages[-1]):
        assert [row.partition(":")[0] for row in message.split("\n")[:-1]] == [f"{name}, line {n}" for n in lines]
    assert f"Skipped {len(lines)} bad row" in caplog.text


def test_a_fault_that_hides_later_rows_is_never_skipped(load):
    with pytest.raises(InputError, match=r"(?s)line 2: The prompt is empty.*line 4: the quotes do not pair up"):
        load("a.csv", 'id,prompt\n1,\n2,a\n3,"b\n4,c\n5,d', skip_bad_rows=True)


def test_text_lines_keep_indentation_and_unicode_separators(load):
    prompts = load("a.txt", "Question, if I may\n\n    b\u2028c\x0cd\x85e  \n[INST] f")
    assert [(p.id, p.where, p.text) for p in prompts] == [
        (0, "a.txt, line 1", "Question, if I may"),
        (1, "a.txt, line 3", "    b\u2028c\x0cd\x85e"),
        (2, "a.txt, line 4", "[INST] f"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.json", '{"model": "m", "prompts": ["a", "b"]}', ["a", "b"]),
        ("a.jsonl", '"a"\n"b"', ["a", "b"]),
        ("a.txt", '{"prompt": "a"}\n', ["a"]),
        ("a.txt", "« café\xa0»".encode("cp1252"), ["« café\xa0»"]),
        ("a.csv", 'prompt\na, b; c\n"d\ne"\nprompt\nf', ["a, b; c", "d\ne", "f"]),
        ("-", 'id, prompt\n1, "a, b"', ["a, b"]),
        pytest.param("a.csv", "id,prompt\n1," + "a" * 200_000, ["a" * 200_000], id="long-cell"),
    ],
)
def test_other_containers(load, name, content, texts):
    assert [p.text for p in load(name, content)] == texts


def test_where_is_the_line_on_which_a_row_starts(load):
    assert [p.where for p in load("a.csv", SPREADSHEET)] == ["a.csv, line 5", "a.csv, line 8"]
    assert [p.where for p in load("a.json", FORMATS["list.json"])] == ["a.json, line 2", "a.json, line 8"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a", "id": "007"}, {"text": "a", "id": "007"}),
        ({"question": "a", "answer": 0}, {"text": "a", "reference": "0"}),
        ({"prompt": "a", "scorer": " Task"}, {"text": "a", "scorer": "task"}),
        ({"instruction": "a", "input": "b", "output": "c"}, {"text": "a\n\nb", "reference": "c"}),
        ({"instruction": "a", "input": "", "text": "b"}, {"text": "a"}),
        (
            {"question_id": 3, "turns": ["a", "b"], "reference": [["c", "d"], "e"]},
            {"id": 3, "text": "a", "reference": "c"},
        ),
        ({"turns": ["a", "b"], "reference": ["", "second"]}, {"text": "a"}),
        ({"messages": [SYSTEM, USER, ASSISTANT, USER]}, {"messages": [SYSTEM, USER, ASSISTANT, USER]}),
        ([USER, ASSISTANT], {"messages": [USER], "reference": "Hello"}),
        ({"prompt": [USER]}, {"messages": [USER]}),
        ({"system_prompt": "Be brief.", "question": "Hi"}, {"messages": [SYSTEM, USER]}),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            {"messages": [USER], "reference": "Hello"},
        ),
        ({"model": "m", "prompt": "a", "max_tokens": 5}, {"text": "a", "max_tokens": 5}),
        ({"url": "/v1/completions", "prompt": "a"}, {"text": "a", "raw": True}),
        ({"request": {"prompt": [1, 2]}}, {"token_ids": [1, 2], "raw": True}),
        ({"request": {"body": '{"prompt": "a"}'}, "response": {}}, {"text": "a", "raw": True}),
        (
            {"custom_id": "r", "url": "/v1/chat/completions", "body": {"messages": [USER], "max_completion_tokens": 8}},
            {"id": "r", "messages": [USER], "max_tokens": 8},
        ),
        (
            {"prompt": "def f():\n", "buggy_solution": "    return 1\n", "canonical_solution": "    return 2\n"},
            {
                "text": "Fix the bug in this function. Reply with the whole corrected function.\n\n"
                "```\ndef f():\n    return 1\n```",
                "reference": "def f():\n    return 2\n",
            },
        ),
    ],
)
def test_row_layouts(load, row, expected):
    [prompt] = load("a.jsonl", json.dumps(row))  # test_traffic.py checks the request, and the fields that are unused
    found = replace(prompt, body=None, server_defaults=False, unused_fields=())
    assert found == Prompt(**{"id": 0, "where": "a.jsonl, line 1", **expected})


def test_a_batched_request_gives_each_of_its_prompts(load):
    prompts = load("a.jsonl", '{"id": "r", "prompt": ["a", "b"]}\n{"prompt": [[1], [2]]}')
    assert [(p.id, p.text or p.token_ids) for p in prompts] == [("r:0", "a"), ("r:1", "b"), (2, [1]), (3, [2])]


def test_conversations_in_table_cells(load):
    assert load("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""Hi""}]"')[0].messages == [USER]
    assert load("a.parquet", parquet([{"messages": [USER]}]))[0].messages == [USER]


def test_column_picks_the_prompt(load):
    assert load("a.csv", "prompt,User Query\na,b", column="user query")[0].text == "b"
    assert load("a.jsonl", '{"prompt": "a", "answer": "b"}', column="answer") == [Prompt(0, "a.jsonl, line 1", "b")]
    with pytest.raises(InputError, match=r"no column 'query'\. Columns found: 'prompt', 'b'"):
        load("a.csv", "prompt,b\n1,2", column="query")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt: no prompts"),
        ("a.json", "[]", "no prompts"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.jsonl", '{"q": "a", "tags": ["b"]}', "line 1: .*Columns found: 'q', 'tags'.*--column"),
        ("a.csv", "Title\nq;n\nWhy, oh, why?;2", "line 2: .*Columns found: 'q', 'n'.*--column"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("a.json", '["a",\n"b"', "line 2: .*no closing"),
        ("a.json", '[["1", "a"]]', "line 1: The row is a list of strings"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": " ", "text": "b"}', "line 2: The prompt is empty"),
        ("a.jsonl", '{"prompt": null}', "line 1: The prompt is empty"),
        ("a.jsonl", '{"prompt": {"a": 1}}', "line 1: The prompt is {'a': 1}"),
        ("a.jsonl", '{"prompt": [1, -2]}', "Token ids must be whole numbers"),
        ("a.jsonl", '{"prompt": "a\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"prompt": "a", "answer": "\\ud83d"}', "line 1: .*'answer'.*surrogate"),
        ("a.jsonl", '{"prompt": "a\\u0000"}', "line 1: .*NUL"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 0}', "line 1: The token limit is '0'"),
        ("a.jsonl", json.dumps({"messages": [SYSTEM, ASSISTANT]}), "line 1: .*no user message"),
        ("a.csv", "prompt,max_tokens\na,1.000", "line 2: The token limit is '1.000'"),
        ("a.csv", "id,prompt\n1,a, b", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c', "line 3: the quotes do not pair up"),
        ("a.csv", "prompt,Prompt\na,b", "two columns are named 'prompt'"),
        ("a.txt", b"one\ntwo\0", "line 2: a NUL"),
        ("a.txt", "éé\n".encode() + b"\xe9", "line 2: byte 0xe9 is not valid"),
        ("a.csv", "query,type\nWhy?,question\nSing,instruction\nHi,chat", "unclear whether line 1 or line 2 is"),
        ("a.csv", "Why is it?\nTell a joke\ntext\nThe last", "unclear whether line 1 or line 3 is"),
        ("a.csv", "query\ntext\nThe last", "unclear whether line 1 or line 2 is"),
        ("a.csv", "1,Sing\n2,Dance\nid,prompt\n3,Run", "unclear whether line 1 or line 3 is"),
        ("a.csv", "Why is it blue?,question\nHi,chat", "unclear whether line 1 is the header or a row"),
        ("a.csv", "Question\nid,prompt\n1,Sing", "unclear whether line 1 or line 2 is"),
        ("a.csv", "Sing,instruction\nWhy?,question", "unclear whether line 1 is the header or a row"),
        ("a.xlsx", b"PK\x03\x04", "Excel workbook"),
        ("a.yaml", "- a\n- b", "not read as prompts"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        pytest.param("a.gz", gzip.compress(b"a" * 100)[:-9], "gzip data is damaged", id="cut-gzip"),
        pytest.param("a.json", "[" * 100_000, "nested more than 200", id="very-deep"),
        pytest.param("a.json", '{"prompt": "a", "b": ' + "[" * 200 + "]" * 200 + "}", "nested more than", id="deep"),
        pytest.param("a.json", '{"id": ' + "1" * 5000 + "}", "too many digits", id="long-number"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(load, name, content, message):
    with pytest.raises(InputError, match=message) as raised:
        load(name, content)
    assert str(raised.value).startswith(name)


def test_paths_that_cannot_be_read(tmp_path):
    for path, cause in [(tmp_path / "absent.txt", "No such file"), (tmp_path, "directory")]:
        with pytest.raises(InputError, match=cause):
            load_prompts(path)


@pytest.mark.parametrize(
    ("limit", "value", "name", "content", "message"),
    [
        ("MAX_FILE_BYTES", 1 << 20, "a.txt", b"a" * (2 << 20), "more than 1 MiB"),
        ("MAX_FILE_BYTES", 1 << 20, "a.gz", gzip.compress(b"a" * (2 << 20)), "more than 1 MiB"),
        ("MAX_FILE_BYTES", 1 << 20, "a.parquet", parquet([{"prompt": "a" * 2048}] * 1024), "more than 1 MiB"),
        ("MAX_PROMPT_LENGTH", 3, "a.txt", "abc\nabcd", "line 2: The prompt has length 4"),
        ("MAX_PROMPTS", 2, "a.txt", "a\nb\nc", "line 3: There are more than 2 prompts"),
    ],
    ids=["file", "gzip", "parquet", "prompt", "count"],
)
def test_limits(load, monkeypatch, limit, value, name, content, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=message):
        load(name, content)


def test_conversation_normalises_and_keeps_the_last_turn():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "name": "n"}, ASSISTANT]
    assert checked_messages(given) == [SYSTEM, {"role": "user", "content": "a\nb", "name": "n"}, ASSISTANT]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "A conversation is a list"),
        ([], "A conversation is a list"),
        ([USER, "Hi"], "Message 2 is 'Hi'"),
        ([{"role": "narrator", "content": "a"}], "role 'narrator'"),
        ([{"role": "user"}], "content None"),
        ([{"role": "user", "content": " "}], "empty"),
        ([{"role": "user", "content": "\udc00"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "'image_url'"),
        ([USER, {"role": "assistant", "content": None, "tool_calls": [{}]}], "Message 2 has the tool call"),
    ],
)
def test_bad_conversations(messages, message):
    with pytest.raises(InputError, match=message):
        checked_messages(messages)


def test_sample_is_even_ordered_seeded_and_nested():
    prompts = [Prompt(i, "", "a", category=category) for i, category in enumerate("a" * 50 + "b" * 10 + "c")]
    chosen = sample_prompts(prompts, 9, seed=1)
    assert Counter(p.category for p in chosen) == {"a": 4, "b": 4, "c": 1}
    assert (
        chosen
        == sorted(chosen, key=lambda p: p.id)
        == sample_prompts(prompts, 9, seed=1)
        != sample_prompts(prompts, 9, seed=2)
    )
    assert set(sample_prompts(prompts, 4, seed=1)) < set(chosen)
    assert sample_prompts(prompts, 100) == prompts
    with pytest.raises(InputError, match="--limit is 0"):
        sample_prompts(prompts, 0)


def test_fingerprint_follows_contents_and_order():
    a, b = Prompt(0, "here", "a"), Prompt(1, "here", "b")
    assert fingerprint([a]) == fingerprint([replace(a, where="there")])
    sets = [[a], [a, b], [b, a], [replace(a, text="b")], [replace(a, raw=True)], [replace(a, max_tokens=1)]]
    sets.append([replace(a, scorer="task")])
    assert len({fingerprint(prompts) for prompts in sets}) == len(sets)
    assert fingerprint([a]) == "bfd502264a3758d5"  # saved sweeps and training runs hold these


def test_built_in_set():
    assert len({p.id for p in load_prompts(BUILT_IN)}) == 16
    assert len({p.category for p in load_prompts(BUILT_IN, limit=7)}) == 7


def test_loading_imports_nothing_heavy():
    script = (
        "import sys; from outrider.platform.prompts import BUILT_IN, load_prompts; load_prompts(BUILT_IN);"
        "assert not {'torch', 'transformers', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("name", "count", "first_id", "start", "references"),
    [
        ("spec_bench", 240, 82, "Draft a professional email", True),
        ("gsm8k_test", 300, 0, "Janet", True),
        ("gsm8k_train", 2000, 0, "Natalia sold clips", True),
        ("humaneval", 82, "HumanEval/0", "from typing import List", True),
        ("code_edit", 20, "Python/0", "Fix the bug", True),
        ("instructions", 2000, 0, "Think of alternatives and paraphrases for the underlined word.\n\nwhat we", False),
    ],
)
def test_public_sets_load_with_no_option(name, count, first_id, start, references):
    path = DATA / f"{name}.jsonl"
    if not path.exists():
        pytest.skip(f"shared/data/{path.name} is absent")
    prompts = load_prompts(path)
    assert (len(prompts), prompts[0].id) == (count, first_id)
    assert prompts[0].text.startswith(start)
    assert any(p.reference for p in prompts) == references
