import torch

from photograft.training.teacher_fitting import select_recurring_seeds

KINDS = torch.eye(32)
SEEDS = torch.tensor([1.0, 1, 1, 0, -1])


def make_tokens(subject, distractor):
    """Two patches of `subject`, one of `distractor`, and two of a background that every image shares."""
    return KINDS[[subject, subject, distractor, 31, 31]]


def test_salient_object_that_does_not_recur_becomes_background():
    tokens = [make_tokens(0, 1 + index // 2) for index in range(10)]
    for seeds in select_recurring_seeds(tokens, [SEEDS] * 10):
        assert seeds.tolist() == [1, 1, -1, 0, -1]


def test_seeds_are_unchanged_without_common_kind_or_enough_images():
    for tokens in [make_tokens(index, 10 + index) for index in range(10)], [make_tokens(0, 1)] * 3:
        assert all(seeds.equal(SEEDS) for seeds in select_recurring_seeds(tokens, [SEEDS] * len(tokens)))


def test_image_of_rarer_kind_keeps_its_subject():
    tokens = [make_tokens(0, 0)] * 9 + [make_tokens(1, 1) + 0.2 * KINDS[0]]
    assert select_recurring_seeds(tokens, [SEEDS] * 10)[-1].equal(SEEDS)


def test_image_without_foreground_seeds_is_unchanged():
    seeds = [-torch.ones(5), *[SEEDS] * 9]
    assert select_recurring_seeds([make_tokens(0, 0)] * 10, seeds)[0].equal(seeds[0])
