import torch

from rarebox.model.vit.token_merging import group_tokens, merge_tokens


def test_look_alikes_share_a_group_and_a_lone_token_keeps_its_own():
    kinds = torch.tensor([0, 0, 1, 0, 1, 2, 0, 1])
    keys = torch.eye(3)[kinds] + 0.05 * torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    groups = group_tokens(keys[None], 3)[0]
    assert torch.equal(groups[:, None] == groups, kinds[:, None] == kinds)


def test_a_merged_token_is_the_mean_of_its_patches():
    tokens, sizes = torch.tensor([[[1.0], [5.0], [7.0]]]), torch.tensor([[3.0, 1.0, 2.0]])
    merged, merged_sizes = merge_tokens(tokens, sizes, torch.tensor([[1, 1, 0]]), 3)
    assert merged.flatten().tolist() == [7, 2, 0] and merged_sizes.tolist() == [[2, 4, 0]]
