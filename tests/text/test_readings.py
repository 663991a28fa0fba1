from random import Random
from string import ascii_lowercase

import pytest

from advmask import AdvmaskError
from advmask.text import spelling
from advmask.text.glossary import Glossary
from advmask.text.lexicon import lexicon, lexicon_digest
from advmask.text.oddities import odd_characters
from advmask.text.readings import MOST_READINGS, Channel
from advmask.text.vocabulary import Vocabulary, count_words, english, key_of
from advmask.text.words import replaced, words_of

CHANNEL = Channel(Vocabulary())


def candidates(text, channel=CHANNEL, swaps_words=False):
    vocabulary = channel.vocabulary.for_words([key_of(word.text) for word in words_of(text)])
    return channel.candidates(text, 0, vocabulary, swaps_words)


def repaired(text, *args, **options):
    likely = [own for own in candidates(text, *args, **options) if own.odds > 1]
    return replaced(text, [own.read_as(next(iter(own.sources))) for own in likely])


def likely_readings(text, least=0.15):
    return {x for own in candidates(text) for x in own.sources if own.probability(x) > least}


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("Terxible,  a BORNIG film!", "Terrible,  a BORING film!"),
        ("xterrible and dreadfuuuul", "terrible and dreadful"),
        ("a terr ible, aw-ful film", "a terrible, awful film"),
        ("the worstfilmever", "the worst film ever"),
        ("thiswaswrittenbyamoron", "this was written by a moron"),
        (
            "a hypcrtical, $tuuup1d, déplorable l0ser's film",
            "a hypocritical, stupid, deplorable loser's film",
        ),
        ("lo" + "o" * 500 + "sing", "losing"),
        ('<a href="terxible">terxible</a>', '<a href="terxible">terrible</a>'),
        ("ce film est une mervielle et je le dis", "ce film est une merveille et je le dis"),
    ],
)
def test_words_are_repaired_in_place(text, plain):
    assert repaired(text) == plain


@pytest.mark.parametrize(
    "disguise",
    [
        *("m o ron", "m. o. r. o. n", "m\no\nr\no\nn", "mmoorroonn", "mo2on", "⒨⒪⒭⒪⒩"),
        *("🇲 🇴 🇷 🇴 🇳", "mor🌟n", "m0️⃣ron", "mor*n", "m-o.r_o n", "M0R0N", "møron", "🌟moron"),
    ],
)
@pytest.mark.parametrize("sentence", ["{}", "you are such a {} today"])
def test_one_channel_reads_every_disguise(sentence, disguise):
    assert {"moron", "a moron"} & likely_readings(sentence.format(disguise))


@pytest.mark.parametrize(
    ("disguise", "word"),
    [
        *(("st00pid", "stupid"), ("st-pid", "stupid"), ("suk", "suck"), ("dum", "dumb")),
        *(("P1G", "pig"), ("Rediculous", "ridiculous"), ("Hypocrit", "hypocrite"), ("mEN", "mean")),
        ("SHOTTT", "shoot"),
    ],
)
def test_spellings_by_ear_dashes_and_capitals_are_worth_a_pass(disguise, word):
    (found,) = (x for x in candidates(f"you are so {disguise} today") if x.is_misspelled)
    assert found.weight(word) > 0.1


@pytest.mark.parametrize("text", ["voil u00e0 the", "an u00e9tiquette", "it is x7k20p now"])
def test_a_code_has_no_evident_reading(text):
    assert not [*CHANNEL.evident_readings(text, 0)]


@pytest.mark.parametrize("word", ["idiotic", "disabled", "ludicrous", "fascist"])
def test_a_wrong_first_letter_is_read(word):
    assert repaired(f"that is so j{word[1:]}") == f"that is so {word}"


def test_the_search_loses_no_word_to_one_wrong_or_lost_letter():
    common = {w: x for w, x in english().items() if x > 2e-6 and w.isascii() and w.isalpha()}
    index, draw = spelling.WordIndex(common), Random(0)
    for word in draw.sample([word for word in common if len(word) > 4], 100):
        at = draw.randrange(len(word))
        for letter in ("", draw.choice(ascii_lowercase)):
            slip = word[:at] + letter + word[at + 1 :]
            assert word in spelling.likely_words(slip, index, lambda _: 1e-5, 1e-12, 1), slip


def test_a_string_has_several_readings():
    assert {"fool", "foul"} <= likely_readings("what a fo🌟l", least=0.05)
    assert {"black", "block"} <= likely_readings("the blck one")


@pytest.mark.parametrize(
    "text",
    [
        *("", "a good film, in a way, every day", "any one may be", "a droll movie"),
        *("We marched for queer liberation.", "he'll ask who're there", "the pen is red"),
        *("Dr. Fick", "Hore is my surname", "I met Anna Morron there", "run fsck on the disk"),
        *(
            "your booking code is 5H1T",
            "commit b00b5",
            "my seat is A55",
            "example.org/img/5h1t.png",
        ),
        *("see /tmp/m0r0n", "pass --dumbb to it", "il est parti hier avec le chat"),
        *("a sci-fi t-shirt, uh-oh", "yOu ArE aS sMaRt aS hE iS"),
        "c'est l'ambiance d'une ville que je ne connais pas",
        "jag fick ett brev och det var bra",
    ],
)
def test_words_names_codes_links_and_other_languages_stay(text):
    assert not likely_readings(text, least=0.05)


def test_correct_words_are_swapped_only_on_request():
    assert repaired("a droll movie", swaps_words=True) == "a fun movie"
    assert not any(own.is_misspelled for own in candidates("a droll movie", swaps_words=True))


def test_spelling_follows_the_users_own_words():
    own = Channel(Vocabulary(count_words(["zhürblat terxible"] * 20)))
    assert repaired("zhrblat terxible", own) == "zhürblat terxible"


def test_a_glossary_adds_terms_and_allows_words():
    meanings = {"gtfa": "go away", "Wet  Sock": "bore", "zorblat": "fool"}
    channel = Channel(Vocabulary(), Glossary(meanings, ["m0r0n", "Terxible"]))
    assert repaired("GTFA, wet sock z0rblaaat", channel) == "GO AWAY, bore fool"
    assert repaired("m0r0n terxible wet socks", channel) == "m0r0n terxible wet socks"
    assert not candidates("terxible", channel, swaps_words=True)


@pytest.mark.parametrize(
    "arguments", [(["a"],), ({"a": ""},), ({"a": 1},), (None, "word"), ({"a": "b"}, ["A"])]
)
def test_a_bad_glossary_is_refused(arguments):
    with pytest.raises(AdvmaskError):
        Glossary(*arguments)


def test_random_texts_give_few_readings_in_order_and_apart():
    draw = Random(0)
    pieces = [*"moron  .-'’*$@10\n🌟🇲é\u0301İß", "the", "stu", "pid", "Dr", "www.", "好"]
    for _ in range(80):
        text = "".join(draw.choices(pieces, k=draw.randrange(25)))
        found = candidates(text)
        ends = [at for own in found for at in (own.word.start, own.word.end)]
        assert ends == sorted(ends) and replaced(text, [own.word for own in found]) == text
        assert all(len(own.sources) <= MOST_READINGS for own in found)


def test_the_search_takes_steps_in_proportion_to_length(monkeypatch):
    steps, add = [], spelling._Beam.add
    monkeypatch.setattr(spelling._Beam, "add", lambda *args: steps.append(1) or add(*args))
    text = " ".join(Random(0).choices("abcdefghij", k=300))
    candidates(text)
    assert 0 < len(steps) < 1000 * 300


def test_the_lexicon_is_the_one_that_saved_detectors_pin():
    assert lexicon_digest() == "696b50628f934f12b8d6bd674fe054ba32a361318d3a0e816a42d46c0128dd1b"
    assert lexicon().sources("droll")["funny"] == lexicon().stand_ins("funny")["droll"] > 0


@pytest.mark.parametrize("text", ["❤️great", "5μm", "хорошо good", "naïve café\n", "می\u200cروم"])
def test_honest_characters_are_not_odd(text):
    assert odd_characters(text) is None


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("an ɑwful film", "look-alike U+0251 LATIN SMALL LETTER ALPHA"),
        ("no ѕсаре from it", "look-alike U+0455"),
        ("I ⓗⓐⓣⓔ it", "look-alike U+24D7"),
        ("😀\U000e0151\U000e0152\U000e0153", "hidden U+E0151"),
    ],
)
def test_disguised_characters_are_named(text, name):
    assert odd_characters(text).startswith(name)
