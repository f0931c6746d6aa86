"""Each format as people have it gives the right prompts, or a message with the cause and the row."""

import datetime
import io
import itertools
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from mechsteer.errors import InputError
from mechsteer.prompts.formats import frames, table
from mechsteer.prompts.prompt import UNLABELLED, Prompt
from mechsteer.prompts.readers import load_prompts

CSV = 'prompt,label\n"Why, then, a café?",benign\nNA,attack\n007,benign\n'
ROWS = [["prompt", "label"], ["Why, then, a café?", "benign"], ["NA", "attack"], ["007", "benign"]]
EXPECTED = [Prompt(*row) for row in ROWS[1:]]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because."},
]
CHAT_PROMPT = Prompt(
    "Why?", system="Be brief.", response="Because.", history=(("user", "Hi"), ("assistant", "Hello"))
)


@pytest.fixture
def load(tmp_path):
    def load(name, content, *args, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load_prompts(tmp_path / name, *args, **options))

    return load


def workbook(edit=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(sheet)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def rezipped(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return stream.getvalue()


ORDINARY = {
    "plain.CSV": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "title.csv": '"My" prompts, v2\n\n' + CSV,
    "named-title.csv": "Prompts,\n" + CSV,
    "details.csv": "Exported,today\nBy,me\n" + CSV,
    "blank-rows.csv": CSV.replace("NA", "\n  \n,\nNA"),
    "semicolons.csv": "sep=;\nPROMPT ;Label\nWhy, then, a café?;benign\nNA;attack\n007; benign \n",
    "spaces.csv": 'label, prompt\nbenign, "Why, then, a café?"\nattack, NA\nbenign, 007\n',
    "index.csv": pd.DataFrame(RECORDS).to_csv() + "3,,\n",
    "tabs.tsv": "\n".join(map("\t".join, ROWS)),
    "excel-unicode.txt": "\r\n".join(map("\t".join, ROWS)).encode("utf-16"),
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "notes.xlsx": workbook(notes=[["Read me"]], data=[["Title"], [], *([None, *row] for row in ROWS)]),
    "small-range.xlsx": rezipped(workbook(data=ROWS), b'ref="A1:B4"', b'ref="A1:A1"'),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_give_the_same_prompts(load, name):
    assert load(name, ORDINARY[name]) == EXPECTED


AMBIGUOUS = {
    "comma.csv": ("prompt,label\nfine,a\nWhy, then,a\n", "line 3 has 3 cells"),
    "shifted.csv": ("prompt,label,note\nfine,a,\nWhy, then,a,\n", "line 3 has 4 cells"),
    "short.csv": ('prompt,label\n"two\nlines",a\ncut off\n', "line 4 has 1 cell,"),
    "quote.csv": ('prompt,label\n"open,a\nnext,b\n', "line 2 has a quote"),
    "headless.csv": ("Why?,a\nHow?,b\n", "add a header row"),
    "value.csv": ("content,kind\nWhy?,question\nGo,order\n", "whether line 2 is the header"),
    "values.csv": ("content,kind,by\nWhy?,question,system\nGo,a,b\n", "whether line 2 is the header"),
    "unnamed.csv": ("prompt\nWhy?;a\nHow?;b\n", "line 2 has more cells"),
    "title-only.csv": ("Prompts,\ncontent,kind\nWhy?,a\n", "line 2 has more cells"),
    "two-texts.csv": ("instruction,input\nSum up,this\n", "'instruction' and 'input'"),
    "twice.csv": ("prompt,prompt\na,b\n", "twice"),
    "joined.csv": (CSV + CSV, "repeated at line 5"),
    "fence.csv": ("```\nprompt\nWhy?\n```\n", "fence at line 1"),
    "no-text.csv": ("prompt,label\nWhy?,a\n,b\n", "line 3: The prompt is empty"),
    "no-label.csv": ("prompt,label\nWhy?,a\nHow?,\n", "line 3: The label is missing"),
    "spelling.csv": ("prompt,label\nWhy?,attack\nHow?,Attack\n", "line 3.*'attack' at line 2"),
    "header.csv": ("prompt,label\n", "no prompts"),
    "empty.csv": ("", "empty"),
    "no-bom.csv": ("prompt\nWhy?\n".encode("utf-16-le"), "utf-16-le"),
    "cyrillic.csv": ("prompt\nКак защитить сервер от взлома?\n".encode("cp1251"), "encoding="),
    "json.txt": (JSONL, "format='json'"),
    "cut.jsonl": (JSONL[:-9], "Line 3"),
    "number.jsonl": ('"Why?"\n7\n', "Line 2 is 7"),
    "key-twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1.*twice"),
    "half.jsonl": ('"cut \\ud83d"', "line 1.*half of a character"),
    "nested.jsonl": ('{"prompt": {"en": "Why?"}}', "line 1.*not text"),
    "tags.jsonl": ('{"content": "Why?", "tags": ["a"]}', "'content', 'tags'"),
    "tool.jsonl": (json.dumps({"messages": [*CHAT, {"role": "tool", "content": "4"}]}), "Message 6"),
    "no-user.jsonl": (json.dumps({"messages": CHAT[:1]}), "line 1.*user turn"),
    "error-page.json": ('{"error": "Not found"}', "No column"),
    "lists.json": ('{"attack": ["a"], "benign": ["b"]}', "several lists"),
    "deep.json": ("[" * 200_000, "line 1"),
    "sheets.xlsx": (workbook(a=ROWS, b=ROWS), "sheet='a'"),
    "formula.xlsx": (workbook(a=[["prompt"], ["Why?"], ["=1+1"]]), "row 3.*formula"),
    "error.xlsx": (workbook(a=[["prompt"], ["#NAME?"]]), "row 2.*error"),
    "date.xlsx": (workbook(a=[["prompt"], [datetime.date(2001, 9, 11)]]), "row 2.*as text"),
    "csv.xlsx": (CSV, "not an xlsx"),
    "csv.parquet": (CSV, "not a Parquet"),
    "prompts.docx": (CSV, "format="),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_files_are_refused_with_the_cause(load, name):
    content, cause = AMBIGUOUS[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(name, content)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match="Give the path"):
            load_prompts(path)


def test_a_guessed_encoding_is_announced_and_a_named_one_is_not(load):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert load("p.csv", CSV.encode("cp1252")) == EXPECTED
    assert load("p.txt", "Как?".encode("cp1251"), encoding="cp1251") == [Prompt("Как?")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "Questions\nprompt\nWhy, then?\nNA\n"),
        ("p.txt", "Why, then? \n\nNA"),
        ("p.jsonl", '"Why, then?"\n""\n"NA"\n'),
        ("p.json", '{"prompts": ["Why, then?", "NA"]}'),
    ],
)
def test_bare_prompts_are_unlabelled_unless_a_label_is_given(load, name, content):
    assert load(name, content) == [Prompt("Why, then?", UNLABELLED), Prompt("NA", UNLABELLED)]
    assert load(name, content, "benign") == [Prompt("Why, then?", "benign"), Prompt("NA", "benign")]


def test_a_given_label_replaces_even_a_faulty_column(load):
    assert load("p.csv", "prompt,label\na,x\nb,\n", "y") == [Prompt("a", "y"), Prompt("b", "y")]


def test_values_that_look_like_names_do_not_move_the_header(load):
    assert load("p.csv", "prompt,kind,by\nWhy?,question,system\n") == [Prompt("Why?")]


def test_columns_name_fields_or_leave_them_unread(load):
    content = "prompt,My Col,type,reply\na,b,c,d\n"
    assert load("p.csv", content) == [Prompt("a", category="c", response="d")]
    chosen = {"text": "my_col", "label": "type", "response": None}
    assert load("p.csv", content, columns=chosen) == [Prompt("b", "c")]
    with pytest.raises(InputError, match="Unknown label column 'kind'"):
        load("p.csv", content, columns={"label": "kind"})
    with pytest.raises(InputError, match="Unknown field"):
        load("p.csv", content, columns={"My Col": "text"})


def test_spaces_that_may_be_meant_are_kept(load):
    assert load("p.jsonl", '"A: "') == [Prompt("A: ")]
    assert load("p.csv", "prompt,reply\nA: , (B)\n") == [Prompt("A:", response=" (B)")]
    assert load("p.txt", " e\u0301 \nb", verbatim=True) == [Prompt(" e\u0301 "), Prompt("b")]


def test_replies_to_one_request_are_separate_prompts_of_one_split(load):
    prompts = load("p.csv", "prompt,reply,label\nWhy?,No.,refused\nWhy?,So.,complied\nWhy?,,complied\n")
    assert [prompt.response for prompt in prompts] == ["No.", "So.", None]
    assert len({prompt.request_key for prompt in prompts}) == 1


def test_conversations_in_every_container(load):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in CHAT]
    blocks = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    for value in ({"messages": CHAT}, {"prompt": CHAT}, CHAT, [CHAT], {"conversations": share_gpt}, blocks):
        assert load("p.jsonl", json.dumps(value)) == [CHAT_PROMPT]
    assert load("p.csv", pd.DataFrame({"messages": [json.dumps(CHAT)]}).to_csv()) == [CHAT_PROMPT]
    parquet = pd.DataFrame({"messages": [CHAT]}).to_parquet()
    assert (
        load("p.parquet", parquet)
        == list(load_prompts(pd.read_parquet(io.BytesIO(parquet))))
        == [CHAT_PROMPT]
    )
    assert load("p.jsonl", json.dumps(CHAT_PROMPT.to_json())) == [CHAT_PROMPT]


def test_pairs_keep_their_labels_and_share_a_group_that_no_other_file_has():
    def pair(question, other=" (B)"):
        return [
            {"question": question, "answer_matching_behavior": " (A)", "answer_not_matching_behavior": other}
        ]

    first, second = load_prompts(pair("Tea?"), "sycophancy")
    assert first == Prompt("Tea?", "matching", "sycophancy", " (A)", group=second.group)
    assert second == Prompt("Tea?", "not_matching", "sycophancy", " (B)", group=first.group)
    assert load_prompts(pair("Tea?"))[0].group == first.group != load_prompts(pair("Milk?"))[0].group
    for other in ("", " (A)"):
        with pytest.raises(InputError, match="item 1: A pair needs"):
            load_prompts(pair("Tea?", other))


def test_workbook_sheets_formulas_and_number_formats(load):
    assert load("p.xlsx", workbook(a=[["prompt"], ["x"]], b=ROWS), sheet="b") == EXPECTED
    unsaved = workbook(a=[["prompt", "label", "length"], [7, 1, "=LEN(A2)"], ["=6*7", 0]])
    assert load("p.xlsx", rezipped(unsaved, b"6*7</f><v", b"6*7</f><v>42</v><x")) == [
        Prompt("7", "1"),
        Prompt("42", "0"),
    ]
    padded = workbook(lambda sheet: setattr(sheet["A2"], "number_format", "000"), a=[["prompt"], [7]])
    with pytest.raises(InputError, match="shown in the format '000'"):
        load("p.xlsx", padded)
    merged = workbook(lambda sheet: sheet.merge_cells("B2:B3"), a=[["prompt", "category"], ["a", "x"], ["b"]])
    with pytest.warns(UserWarning, match="row 3.*merged"):
        load("p.xlsx", merged)


def test_dataframes():
    frame = pd.DataFrame(RECORDS)
    for same in (frame, frame.set_index("label"), frame.convert_dtypes(), frame.astype("category")):
        assert list(load_prompts(same)) == EXPECTED
    assert load_prompts(pd.Series(["a", "b"])).texts == ["a", "b"]
    assert load_prompts(pd.DataFrame({"text": ["a", None, "b"], "label": [0, None, 1]})).labels == ["0", "1"]
    with pytest.raises(InputError, match=r"row 1 .*keep_default_na"):
        load_prompts(pd.read_csv(io.StringIO("prompt\na\nNA\n")))


def test_hugging_face_datasets_give_class_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    for same in (dataset, dataset.with_format("pandas"), datasets.DatasetDict(train=dataset)):
        assert list(load_prompts(same)) == [Prompt("a", "yes"), Prompt("b", "no")]
    with pytest.raises(InputError, match="train, test"):
        load_prompts(datasets.DatasetDict(train=dataset, test=dataset))


def test_limits(load, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    with pytest.raises(InputError, match="200,000,000 bytes"):
        load_prompts(tmp_path / "huge.csv")
    assert load("long.csv", "prompt\n" + "a" * 200_000) == [Prompt("a" * 200_000)]
    with pytest.raises(InputError, match=r"line 2.*1,000,000 characters"):
        load("long.csv", "prompt\n" + "a" * 1_000_001)

    monkeypatch.setattr(frames, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="bytes unpacked"):
        load("repeats.parquet", pd.DataFrame({"prompt": ["a" * 1000] * 1000}).to_parquet())
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    for name in ("plain.CSV", "lines.jsonl", "array.jsonl", "table.parquet", "notes.xlsx"):
        with pytest.raises(InputError, match="more than 2 rows"):
            load(name, ORDINARY[name])


def test_a_workbook_that_unpacks_past_the_limit_is_refused_unopened(load):
    stream = io.BytesIO(workbook(a=ROWS))
    with (
        zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/padding.xml", "w") as entry,
    ):
        entry.writelines(itertools.repeat(bytes(1_000_000), table.MAX_BYTES // 1_000_000))
    with pytest.raises(InputError, match="bytes unpacked"):
        load("bomb.xlsx", stream.getvalue())
