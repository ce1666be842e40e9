import pytest

from tinygrad_seq import nn


@pytest.mark.peer
def test_a_layer_given_a_pytorch_tensor_names_it_and_the_way_out():
    import torch

    with pytest.raises((TypeError, ValueError), match=r"torch\.Tensor\(2, 1, 2\).*from_dlpack"):
        nn.Recurrent(nn.GRUCell(2, 2))(torch.ones(2, 1, 2))
