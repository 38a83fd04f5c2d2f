"""Trains a graph convolution, and the weights of its edges, to find communities in a graph.

The graph is drawn at random: most edges stay within a community, and a node's features alone say
little about its own. Run it with `python examples/graph_convolution.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hpc_ops
from hpc_ops import sparse

COMMUNITIES, FEATURES, DEGREE = 8, 32, 16


def draw_graph(nodes: int) -> tuple[sparse.SparseMatrix, Tensor, Tensor]:
    """The adjacency, whose rows sum to one, and each node's features and community."""
    labels = torch.arange(nodes) % COMMUNITIES
    rows = torch.arange(nodes).repeat_interleave(DEGREE)
    anyone = torch.randint(nodes - nodes % COMMUNITIES, rows.shape)
    member = anyone - anyone % COMMUNITIES + labels[rows]
    edges = torch.stack([rows, torch.where(torch.rand(rows.shape) < 0.6, member, anyone)])
    weights = torch.full(rows.shape, 1 / DEGREE)
    adjacency = torch.sparse_coo_tensor(edges, weights, (nodes, nodes), check_invariants=True)
    features = 0.15 * torch.randn(COMMUNITIES, FEATURES)[labels] + torch.randn(nodes, FEATURES)
    return sparse.prepare(adjacency), features, labels


class GraphNetwork(nn.Module):
    def __init__(self, adjacency: sparse.SparseMatrix) -> None:
        super().__init__()
        self.adjacency = adjacency
        self.edge_gains = nn.Parameter(torch.ones_like(adjacency.values))
        self.first = hpc_ops.nn.Linear(FEATURES, 64)
        self.second = hpc_ops.nn.Linear(64, COMMUNITIES)

    def forward(self, features: Tensor) -> Tensor:
        adjacency = self.adjacency.with_values(self.adjacency.values * self.edge_gains)
        hidden = F.relu(self.first(sparse.mm(adjacency, features)))
        return sparse.mm(adjacency, self.second(hidden))


def train(device: str, nodes: int = 20_000, steps: int = 40) -> float:
    """Returns the accuracy on the nine tenths of the nodes whose labels it never saw."""
    torch.manual_seed(0)
    with torch.device(device):
        adjacency, features, labels = draw_graph(nodes)
        model = GraphNetwork(adjacency)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    known = nodes // 10
    for _ in range(steps):
        optimizer.zero_grad()
        hpc_ops.cross_entropy(model(features)[:known], labels[:known]).backward()
        optimizer.step()
    return float((model(features).argmax(1) == labels)[known:].float().mean())


if __name__ == "__main__":
    accuracy = train("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Accuracy on unlabelled nodes: {accuracy:.1%}; guessing gives {1 / COMMUNITIES:.1%}")
