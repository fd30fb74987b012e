import torch

import budwood as bw


def test_a_users_data_set_is_not_taken_for_torchs_class_of_the_same_name():
    class TensorDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return 10 * self.tensors[0][index]

    (batch,) = bw.batches(TensorDataset(torch.arange(3)), batch_size=3, shuffle=False)
    assert batch.data.tolist() == [0, 10, 20]
