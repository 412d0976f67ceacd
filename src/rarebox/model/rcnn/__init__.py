"""The paper's backbone, proposer and pooler: the parts of Faster R-CNN that come before the region head."""
