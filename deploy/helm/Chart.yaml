apiVersion: v2
name: evalq
description: evalq's coordinators and workers, with a pod for each sandbox
version: 0.1.0
appVersion: 0.1.0
# For ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
