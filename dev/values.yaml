# The chart's values on the development cluster, whose images are loaded and never pulled.
image: {registry: localhost, repository: aliquot, tag: dev, pullPolicy: Never}
scheduler:
  image: {registry: localhost, repository: kube-scheduler, tag: dev, pullPolicy: Never}
