# A granted share is really there
# Every pod has a share of 2,000 MiB, and nothing here can stop a pod from taking more. tensorflow
# takes 7,227 MiB. That harms nobody, so it is left alone, and notebook is placed on another card.
# Then hog takes the rest of notebook's card, so hog is evicted, and both pods are told why.
apiVersion: v1
kind: Pod
metadata:
  name: tensorflow
  annotations: {sandbox.gpudeck.io/uses: 7227Mi, sandbox.gpudeck.io/busy: "90"}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/memory: 2000Mi}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  labels: {demo-shows-status: ""}
  annotations: {sandbox.gpudeck.io/uses: 500Mi, sandbox.gpudeck.io/runs-for: 1h}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/memory: 2000Mi}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: hog
  annotations: {sandbox.gpudeck.io/uses: 7000Mi, sandbox.gpudeck.io/stops-after: 1s}
spec:
  containers:
    - {name: main, image: cuda-app, resources: {limits: {gpudeck.io/memory: 2000Mi}}}
