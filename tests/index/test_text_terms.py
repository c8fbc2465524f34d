"""The tokenizer and the near-duplicate signatures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom.index.text_signatures import NO_SIGNATURES, is_near_duplicate
from feedloom.index.text_terms import contains_text, tokenize_records
from feedloom.records import MAX_TEXT_LENGTH
from feedloom.storage.item_records import ADDED, ItemRecord

ARTICLE = " ".join(f"word{n}" for n in range(300))


def get_terms(title=None, **fields):
    return set(tokenize_records([ItemRecord("p", ADDED, title=title, **fields).pack()]).terms.tolist())


def are_near_duplicates(first, second):
    signatures = tokenize_records([ItemRecord("p", ADDED, text=text).pack() for text in (first, second)]).signatures
    return is_near_duplicate(signatures, 0, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("STRASSE", "Straße"),
        ("ΟΔΟΣ", "οδός"),
        ("Москва", "МОСКВА"),
        ("İstanbul", "istanbul"),
        ("Cafe\u0301", "café"),
        ("ＡＢＣ１ ﬁlm", "abc1 film"),
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("\u1112\u1161\u11ab\u1100\u1173\u11af", "한글"),
        ("hy\xadphen", "hyphen"),
        ("visas", "visa"),
        ('one\ntwo\x01three"four\\five', "one two three four five"),
    ],
)
def test_equivalent_spellings_have_equal_terms(first, second):
    assert get_terms(first) == get_terms(second) != set()


@pytest.mark.parametrize(
    ("text", "contained", "unrelated"),
    [
        ("我想去北京旅游", "北京", "上海"),
        ("我的猫", "猫", "狗"),
        ("東京タワーのチケット", "チケット", "ホテル"),
        ("ร้านอาหารในกรุงเทพ", "อาหาร", "ทะเล"),
        ("서울에서 여행", "서울", "부산"),
        ("iPhone手机", "iphone", "android"),
        ("दिल्ली यात्रा", "दिल्ली", "दिल"),
    ],
)
def test_words_are_found_in_any_script(text, contained, unrelated):
    assert get_terms(contained) <= get_terms(text)
    assert not get_terms(unrelated) & get_terms(text)


def test_long_words_share_a_stem_unless_they_have_digits():
    assert get_terms("travelling") & get_terms("traveller") == get_terms("travel")
    assert not get_terms("sku1234567") & get_terms("sku1234568")


def test_tags_are_terms_but_not_text():
    records = [ItemRecord("p", ADDED, title=title, tags=["rye"]).pack() for title in (None, "?!", "bread")]
    assert [contains_text([record]) for record in records] == [False, False, True]
    assert get_terms(tags=["rye"]) == get_terms("?!", tags=["rye"]) == get_terms("rye")
    assert get_terms("bread", tags=["Rye", "null"], text="oven") == get_terms("bread rye null oven")


@given(st.text(), st.text(), st.text(min_size=1))
def test_other_fields_do_not_affect_terms(title, text, other):
    other += '\\",]}['
    record_terms = get_terms(title, text=text, author=other, original=other, attributes={other: [other, 1, True]})
    assert record_terms == get_terms(f"{title} {text}")


@pytest.mark.parametrize("character", ["\ufdfa", "㍿", "¼", "\x01", "한"])
def test_longest_expansions_fit_the_buffers(character):
    assert get_terms(text=character * MAX_TEXT_LENGTH) == get_terms(character * 8)


def test_near_duplicates():
    title = "Do I need a transit visa for London?"
    assert are_near_duplicates(title, "do i need a TRANSIT visa for london")
    assert are_near_duplicates(ARTICLE, ARTICLE.replace("word150", "edited"))
    assert not are_near_duplicates(title, title.replace("London", "Paris"))
    assert not are_near_duplicates(ARTICLE, ARTICLE[: len(ARTICLE) // 2])
    assert not are_near_duplicates("Photo of the day", "Photo of the day")
    assert not is_near_duplicate(NO_SIGNATURES, 0, 1)
