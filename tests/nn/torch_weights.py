"""Where PyTorch keeps what our classic cells hold."""


def load_torch_state(layer, arrays):
    """Fill `layer`, an nn.RNN, LSTM or GRU, from arrays under PyTorch's keys."""
    directions = ["", "_reverse"][: 1 + layer.bidirectional]
    suffixes = [f"_l{index}{way}" for index in range(layer.num_layers) for way in directions]
    for cell, suffix in zip(layer.cells, suffixes, strict=True):
        cell.W.assign(arrays["weight_ih" + suffix].T)
        cell.U.assign(arrays["weight_hh" + suffix].T)
        if layer.proj_size:
            cell.P.assign(arrays["weight_hr" + suffix].T)
        if layer.bias:
            recurrent = arrays["bias_hh" + suffix].copy()
            if hasattr(cell, "b_h"):
                cell.b_h.assign(recurrent[-cell.hidden_size :])
                recurrent[-cell.hidden_size :] = 0
            cell.b.assign(arrays["bias_ih" + suffix] + recurrent)
