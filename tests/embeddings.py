"""Helpers for tests of embeddings. Their model2vec models are created on disk, so that none is downloaded."""

import numpy as np
from model2vec import StaticModel
from tokenizers import Tokenizer, models, pre_tokenizers

TOPIC_WORDS = (("bread", "dough", "oven"), ("bike", "wheel", "saddle"), ("piano", "chord", "melody"))


def save_model(directory, seed=0, dimension=16):
    """Save a model in which the words of one topic have similar vectors. Return the configuration that names it."""
    generator = np.random.default_rng(seed)
    words = ["[UNK]", *(word for topic in TOPIC_WORDS for word in topic)]
    centres = np.repeat(generator.normal(size=(len(TOPIC_WORDS), dimension)), len(TOPIC_WORDS[0]), axis=0)
    vectors = np.vstack([np.zeros(dimension), centres + 0.2 * generator.normal(size=centres.shape)])
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    StaticModel(vectors.astype(np.float32), tokenizer, normalize=True).save_pretrained(directory)
    return {"embeddings": {"model": str(directory)}}


def get_unit_vectors(engine, item_ids):
    """Return the vectors that the engine's replica holds for `item_ids`."""
    engine.warm()
    catalogue = engine.service.runtime.replica.view.catalogue
    return catalogue.embeddings.get_unit_vectors(catalogue.find(item_ids))
