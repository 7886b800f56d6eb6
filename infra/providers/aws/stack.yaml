AWSTemplateFormatVersion: "2010-09-09"
Description: A Regrow controller host, with the rights and security groups that its jobs need

Parameters:
  Bucket:
    Type: String
    AllowedPattern: "[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
    Description: An existing bucket for code, checkpoints, data and models. It outlives the stack
  Build:
    Type: String
    AllowedPattern: "s3://[a-zA-Z0-9./_+-]+[.]whl"
    Description: The Regrow wheel in that bucket, which `regrow stack` uploads
  Vpc:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: For the nodes, and the first for the host. They must reach S3, SSM and a package index
  HostType:
    Type: String
    Default: t3.medium
  HostImage:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-x86_64
  HostDiskGb:
    Type: Number
    Default: 60
    MinValue: 30
    Description: Each job's output folder is copied to the host when the job ends
  HyperPodRole:
    Type: String
    Default: ""
    Description: The name of a HyperPod execution role. With none, the host has no HyperPod rights

Conditions:
  WithHyperPod: !Not [!Equals [!Ref HyperPodRole, ""]]

Resources:
  NodeSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Regrow nodes
      VpcId: !Ref Vpc
  NodesFromNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !Ref NodeSecurityGroup
      IpProtocol: "-1"
      SourceSecurityGroupId: !Ref NodeSecurityGroup
  # EFA traffic is not IP, so only a rule that names the group lets it out.
  NodesToNodes:
    Type: AWS::EC2::SecurityGroupEgress
    Properties:
      GroupId: !Ref NodeSecurityGroup
      IpProtocol: "-1"
      DestinationSecurityGroupId: !Ref NodeSecurityGroup
  # A group's first rule for outgoing traffic takes the place of the default one.
  NodesToAnywhere:
    Type: AWS::EC2::SecurityGroupEgress
    DependsOn: NodesToNodes
    Properties:
      GroupId: !Ref NodeSecurityGroup
      IpProtocol: "-1"
      CidrIp: 0.0.0.0/0
  HostSecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The Regrow controller host
      VpcId: !Ref Vpc
      # Each job listens on a port that the kernel picks. Prefect listens on loopback only.
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 32768, ToPort: 60999, SourceSecurityGroupId: !Ref NodeSecurityGroup}

  NodeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
  NodeInstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref NodeRole]
  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles:
        - !Ref NodeRole
        - !If [WithHyperPod, !Ref HyperPodRole, !Ref AWS::NoValue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:ListBucketMultipartUploads]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/*
          # What is there is run by other machines, the host among them.
          - Effect: Deny
            Action: [s3:PutObject, s3:DeleteObject]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/regrow/control/*
          - Effect: Allow
            Action: [ssm:GetParameter]
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/regrow/tokens/*

  HostRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
  HostInstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref HostRole]
  HostPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HostRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/*
          - Effect: Allow
            Action: [ssm:PutParameter, ssm:DeleteParameter]
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/regrow/tokens/*
          - Effect: Allow
            Action: [ssm:GetParameter]
            Resource:
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/regrow/secrets/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
          - Effect: Allow
            Action: [cloudformation:DescribeStacks]
            Resource: !Ref AWS::StackId
          # IAM cannot limit these to some resources.
          - Effect: Allow
            Action:
              - cloudwatch:PutMetricData
              - ec2:DescribeCapacityReservations
              - ec2:DescribeImages
              - ec2:DescribeInstances
              - ec2:DescribeInstanceStatus
              - ec2:DescribeInstanceTypes
              - ec2:DescribeLaunchTemplateVersions
              - ec2:DescribeSubnets
              - ec2:DescribeVpcs
            Resource: "*"
          - Effect: Allow
            Action: [ec2:RunInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {"aws:RequestTag/regrow:bucket": !Ref Bucket}
          - Sid: WhatAnInstanceIsMadeOf
            Effect: Allow
            Action: [ec2:RunInstances]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:capacity-reservation/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:key-pair/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:launch-template/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:placement-group/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:spot-instances-request/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:volume/*
          - Effect: Allow
            Action: [ec2:CreateTags]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
            Condition:
              StringEquals: {"ec2:CreateAction": RunInstances}
          - Effect: Allow
            Action: [ec2:TerminateInstances, ec2:RebootInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {"aws:ResourceTag/regrow:bucket": !Ref Bucket}
          - Effect: Allow
            Action: [iam:PassRole]
            Resource: !GetAtt NodeRole.Arn
          - Sid: ForTheFirstSpotInstance
            Effect: Allow
            Action: [iam:CreateServiceLinkedRole]
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
          - Sid: ForTheTunnel
            Effect: Allow
            Action:
              - ssm:UpdateInstanceInformation
              - ssmmessages:CreateControlChannel
              - ssmmessages:CreateDataChannel
              - ssmmessages:OpenControlChannel
              - ssmmessages:OpenDataChannel
            Resource: "*"
  HostHyperPodPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: WithHyperPod
    Properties:
      Roles: [!Ref HostRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - sagemaker:BatchAddClusterNodes
              - sagemaker:BatchDeleteClusterNodes
              - sagemaker:BatchRebootClusterNodes
              - sagemaker:BatchReplaceClusterNodes
              - sagemaker:CreateCluster
              - sagemaker:AddTags
              - sagemaker:DescribeCluster
              - sagemaker:DescribeTrainingPlan
              - sagemaker:ListClusterNodes
              - sagemaker:ListTags
            Resource:
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:cluster/*
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:training-plan/*
              - !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:reserved-capacity/*
          - Effect: Allow
            Action: [sagemaker:DeleteCluster]
            Resource: !Sub arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:cluster/*
            Condition:
              StringEquals: {"aws:ResourceTag/regrow:bucket": !Ref Bucket}
          - Effect: Allow
            Action: [iam:PassRole]
            Resource:
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${HyperPodRole}
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/*/${HyperPodRole}

  SenderPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: For people who send jobs to the Regrow controller host
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: [s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/regrow/control/sent/*
          - Effect: Allow
            Action: [ssm:PutParameter]
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/regrow/secrets/*
          - Effect: Allow
            Action: [cloudformation:DescribeStacks]
            Resource: !Ref AWS::StackId
          - Sid: ForTheTunnel
            Effect: Allow
            Action: [ssm:StartSession]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/${Host}
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::document/AWS-StartPortForwardingSession
          - Sid: ForTheTunnelOnceOpen
            Effect: Allow
            Action: [ssm:ResumeSession, ssm:TerminateSession, ssmmessages:OpenDataChannel]
            Resource: !Sub arn:${AWS::Partition}:ssm:*:*:session/${!aws:userid}-*

  HostTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref HostImage
        InstanceType: !Ref HostType
        IamInstanceProfile: {Arn: !GetAtt HostInstanceProfile.Arn}
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/xvda
            Ebs: {VolumeSize: !Ref HostDiskGb, VolumeType: gp3, Encrypted: true}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/bash
            set -e
            dnf install -y python3.11
            useradd --create-home regrow
            python3.11 -m venv /opt/regrow
            aws s3 cp '${Build}' /opt/regrow/
            # /tmp is held in memory here, and is too small for torch.
            TMPDIR=/var/tmp /opt/regrow/bin/pip install --no-cache-dir /opt/regrow/*.whl
            ln -s /opt/regrow/bin/regrow /usr/local/bin/regrow
            cat >/etc/systemd/system/regrow.service <<UNIT
            [Unit]
            Wants=network-online.target
            After=network-online.target
            [Service]
            User=regrow
            Environment=AWS_REGION=${AWS::Region} TMPDIR=/var/tmp
            ExecStart=/opt/regrow/bin/regrow serve --port 4200
            Restart=always
            KillMode=mixed
            TimeoutStopSec=900
            LimitNOFILE=65536
            [Install]
            WantedBy=multi-user.target
            UNIT
            systemctl enable --now regrow.service
  Host:
    Type: AWS::EC2::Instance
    DependsOn: HostPolicy
    Properties:
      LaunchTemplate:
        LaunchTemplateId: !Ref HostTemplate
        Version: !GetAtt HostTemplate.LatestVersionNumber
      SubnetId: !Select [0, !Ref Subnets]
      SecurityGroupIds: [!Ref HostSecurityGroup]
      Tags:
        - {Key: Name, Value: !Sub "${AWS::StackName} controller"}

Outputs:
  Tunnel:
    Description: Leave this running, and set PREFECT_API_URL=http://127.0.0.1:4200/api
    Value: !Sub >-
      aws ssm start-session --region ${AWS::Region} --target ${Host}
      --document-name AWS-StartPortForwardingSession --parameters portNumber=4200,localPortNumber=4200
  SenderPolicy:
    Value: !Ref SenderPolicy
  Bucket:
    Value: !Ref Bucket
  Subnets:
    Value: !Join [",", !Ref Subnets]
  NodeSecurityGroup:
    Value: !Ref NodeSecurityGroup
  NodeInstanceProfile:
    Value: !GetAtt NodeInstanceProfile.Arn
