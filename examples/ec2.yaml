command: [train.py]
setup: pip install -r requirements.txt
python: /opt/pytorch/bin/python    # the image's Python that has torch
secrets: [HF_TOKEN]
nodes: 4
spares: 1
provider:
  kind: ec2
  stack: regrow                    # supplies the bucket, subnets, security group and instance profile
  ami: ami-0123456789abcdef0
  instance_type: p5.48xlarge
  efa: true
