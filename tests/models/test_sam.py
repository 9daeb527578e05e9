import pytest
import torch

from photograft.models.pretrained import SAM2, load_pretrained_weights
from photograft.models.sam import PointLabel, Sam
from photograft.models.tensor_ops import normalize_imagenet

pytestmark = pytest.mark.slow
RESOLUTION = 256  # the third stage then has 16 x 16 tokens, which its windows of 14 must pad


@pytest.fixture(scope="module")
def weights():
    return load_pretrained_weights(SAM2)


def build_reference_model(weights):
    from transformers import Sam2Config, Sam2Model

    model = Sam2Model(Sam2Config()).eval()
    assert not model.load_state_dict(weights, strict=False).missing_keys
    model.backbone_feature_sizes = [(RESOLUTION // stride,) * 2 for stride in (4, 8, 16)]
    model.prompt_encoder.input_image_size = RESOLUTION
    model.prompt_encoder.image_embedding_size = (RESOLUTION // 16,) * 2
    return model


@torch.no_grad()
def test_sam_matches_transformers_on_point_and_box_prompts(weights):
    images = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(images, RESOLUTION)
    points, box = torch.tensor([[[100.0, 90], [30, 200]]]), torch.tensor([[[40.0, 50, 180, 170]]])
    labels = torch.tensor([[PointLabel.FOREGROUND, PointLabel.BACKGROUND]])
    corner_labels = torch.tensor([[PointLabel.BOX_TOP_LEFT, PointLabel.BOX_BOTTOM_RIGHT]])
    model, reference = Sam.from_checkpoint(weights), build_reference_model(weights)
    embedding = model.encode_images(images)

    for coordinates, roles, keywords in (
        (points, labels, {"input_points": points[None], "input_labels": labels[None]}),
        (box.view(1, 2, 2), corner_labels, {"input_boxes": box}),
    ):
        actual = model(embedding, (coordinates + 0.5) / RESOLUTION, roles)
        expected = reference(pixel_values=normalize_imagenet(images), **keywords)
        torch.testing.assert_close(actual.logits[:, 1:], expected.pred_masks[0], atol=1e-3, rtol=0)
        torch.testing.assert_close(actual.predicted_iou[:, 1:], expected.iou_scores[0], atol=1e-4, rtol=0)
