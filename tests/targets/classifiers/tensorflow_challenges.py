"""Uses TensorFlow to write a challenge's checkpoint with random values, and its reference logits and gradients.

python tensorflow_challenges.py mnist|cifar10 DIRECTORY

The gradients are taken in float64. In float32 a few of an image's three million activations round to the other side of
the ReLU's threshold, so two libraries' gradients differ by some parts in a thousand.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf


class Graph:
    def __init__(self, dtype):
        self.dtype, self.random = dtype, np.random.default_rng(0)

    def create_variable(self, values, name):
        return tf.cast(tf.Variable(values.astype("f"), name=name), self.dtype)

    def sample_weights(self, *shape, name=None):
        return self.create_variable(self.random.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape), name)

    def sample_uniform(self, center, size, name=None):
        return self.create_variable(self.random.uniform(center - 0.4, center + 0.4, size), name)

    def build_mnist(self, features):
        for in_channels, out_channels in ((1, 32), (32, 64)):
            features = tf.nn.conv2d(
                features, self.sample_weights(5, 5, in_channels, out_channels), 1, "SAME"
            ) + self.sample_uniform(0, out_channels)
            features = tf.nn.max_pool2d(tf.nn.relu(features), 2, 2, "SAME")
        hidden = tf.reshape(features, [-1, 3136]) @ self.sample_weights(3136, 1024) + self.sample_uniform(0, 1024)
        return tf.nn.relu(hidden) @ self.sample_weights(1024, 10) + self.sample_uniform(0, 10)

    def standardize(self, pixels):
        if self.dtype == "float32":  # the only dtype that TensorFlow's fused operations accept, here and below
            return tf.image.per_image_standardization(pixels)
        deviation = tf.maximum(tf.math.reduce_std(pixels, [1, 2, 3], True), 3072**-0.5)
        return (pixels - tf.reduce_mean(pixels, [1, 2, 3], True)) / deviation

    def activate(self, scope, features):
        centers = {"gamma": 1, "beta": 0, "moving_mean": 0, "moving_variance": 1}
        gamma, beta, mean, variance = (
            self.sample_uniform(center, features.shape[3], f"{scope}/BatchNorm/{name}")
            for name, center in centers.items()
        )
        if self.dtype == "float32":
            features = tf.nn.fused_batch_norm(features, gamma, beta, mean, variance, 1e-3, is_training=False)[0]
        else:
            features = tf.nn.batch_normalization(features, mean, variance, beta, gamma, 1e-3)
        return tf.maximum(features, 0.1 * features)

    def convolve(self, scope, features, width, stride=1):
        return tf.nn.conv2d(
            features, self.sample_weights(3, 3, features.shape[3], width, name=f"{scope}/DW"), stride, "SAME"
        )

    def build_cifar10(self, pixels):
        features = self.convolve("input/init_conv", self.standardize(pixels * 255), 16)
        for stage, width in enumerate((160, 320, 640), 1):
            for index in range(5):
                unit, stride = f"unit_{stage}_{index}", 2 if stage > 1 and not index else 1
                if unit == "unit_1_0":
                    shortcut = activated = self.activate(f"{unit}/shared_activation", features)
                else:
                    shortcut, activated = features, self.activate(f"{unit}/residual_only_activation", features)
                if channel_padding := (width - features.shape[3]) // 2:
                    pooled = tf.nn.avg_pool2d(shortcut, stride, stride, "VALID")
                    shortcut = tf.pad(pooled, [[0, 0]] * 3 + [[channel_padding] * 2])
                middle = self.activate(f"{unit}/sub2", self.convolve(f"{unit}/sub1/conv1", activated, width, stride))
                features = shortcut + self.convolve(f"{unit}/sub2/conv2", middle, width)
        pooled = tf.reduce_mean(self.activate("unit_last", features), [1, 2])
        return pooled @ self.sample_weights(640, 10, name="logit/DW") + self.sample_uniform(0, 10, "logit/biases")


def evaluate(name, images, dtype, checkpoint=None):
    with tf.Graph().as_default(), tf.Session() as session:
        pixels = tf.constant(images, dtype)
        logits = getattr(Graph(dtype), f"build_{name}")(pixels)
        margin = tf.reduce_sum(logits[:, 0] - logits[:, 1])
        (gradient,) = tf.gradients(margin, pixels)
        if checkpoint:  # the published ones hold an optimizer's variables too
            tf.train.MomentumOptimizer(0.1, 0.9).minimize(margin, tf.train.get_or_create_global_step())
        session.run(tf.global_variables_initializer())
        if checkpoint:
            checkpoint.parent.mkdir(parents=True)
            tf.train.Saver().save(session, str(checkpoint), 7, write_meta_graph=False)
        return session.run([logits, gradient])


if __name__ == "__main__":
    name, directory = sys.argv[1], Path(sys.argv[2])
    images = np.random.default_rng(1).random((4, 28, 28, 1) if name == "mnist" else (4, 32, 32, 3), "f")
    if name == "cifar10":
        images[-1] *= 1e-4  # nearly constant, so that the lower bound on its standard deviation applies
    logits, _ = evaluate(name, images, "float32", directory / "models/secret/checkpoint")
    np.savez(directory / "reference.npz", images=images, logits=logits, gradient=evaluate(name, images, "float64")[1])
