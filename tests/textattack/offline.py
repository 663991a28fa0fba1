"""Lets TextAttack start with no downloads."""

import os
from pathlib import Path

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS


def prepare(folder):
    stop_words = Path(folder, "corpora", "stopwords", "english")
    stop_words.parent.mkdir(parents=True)
    stop_words.write_text("\n".join(ENGLISH_STOP_WORDS))
    Path(folder, "post_install_check_3").touch()
    os.environ.update(TA_CACHE_DIR=str(folder), NLTK_DATA=str(folder))
