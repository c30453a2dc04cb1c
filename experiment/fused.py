"""The system f-fused, which is not the paper's, and runs only when --systems names it."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from .. import systems, vlm
from ..beyond import fusion
from ..systems import Answer, Predictions, SecondStage, Tested, TestSet


def fused(test: TestSet, model: Tested, second_stage: SecondStage) -> Predictions:
    """Send each video that the multiclass model finds anomalous.

    A sent video's class is then chosen from the model's and the VLM's probabilities together.
    """
    classes = test.recipe.classes
    cnn = systems.multiclass_cnn(test, model)
    sent = cnn.predicted != classes.normal
    answers = [Answer(np.zeros((1, len(classes)))) for _ in sent]
    for i in tqdm(np.flatnonzero(sent), "f-fused", unit="video", delay=1, disable=None):
        chosen = vlm.even_frames(len(test.videos[i].frames()), test.policy)
        answers[i] = second_stage(test.videos[i], chosen, [classes.anomalies])
    scores = fusion.fuse(cnn.scores, np.array([answer.probabilities[0] for answer in answers]))
    predicted = np.where(sent, scores[:, :-1].argmax(1), classes.normal)
    return replace(cnn, predicted=predicted, sent=sent, scores=scores, answers=answers)
