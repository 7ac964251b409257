apiVersion: v2
name: gpudeck
description: Share GPUs among Kubernetes pods, card by card.
version: 0.2.0
appVersion: 0.2.0
# The -0 admits the suffixes that managed clusters add, as in v1.31.4-eks-2d5f260.
kubeVersion: ">=1.31.0-0"
