//! The functions of the activation engine.

macro_rules! functions {
    ($($(#[$doc:meta])* $variant:ident $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub enum Function {
            $($(#[$doc])* $variant),*
        }

        impl Function {
            pub const ALL: &[Function] = &[$(Function::$variant),*];

            pub const fn name(self) -> &'static str {
                match self {
                    $(Function::$variant => $text),*
                }
            }
        }
    };
}

functions! {
    #[default]
    Identity "identity",
    Copy "copy",
    Relu "relu",
    Abs "abs",
    Sign "sign",
    Square "square",
    Exp "exp",
    Ln "ln",
    Sqrt "sqrt",
    Rsqrt "rsqrt",
    Tanh "tanh",
    Sigmoid "sigmoid",
    Silu "silu",
    Erf "erf",
    /// The exact form, with erf.
    Gelu "gelu",
    /// Only for arguments within [-pi, pi].
    Sin "sin",
    Arctan "arctan",
    /// Only for magnitudes within 2^-42 and 2^42.
    Reciprocal "reciprocal",
    Softplus "softplus",
    Mish "mish",
    GeluTanh "gelu_tanh",
    /// `x * sigmoid(1.702 * x)`
    GeluSigmoid "gelu_sigmoid",
    ErfSlope "erf_slope",
    GeluSlope "gelu_slope",
    GeluSigmoidSlope "gelu_sigmoid_slope",
    SiluSlope "silu_slope",
}
