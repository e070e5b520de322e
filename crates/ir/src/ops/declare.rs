//! The macro that turns one declaration into an opcode, a schema and a builder method.

use crate::{DType, Kind, Operand, Tensor, Type, Value};

/// A Rust type that a builder method takes for an operand.
pub(super) trait Argument {
    const KIND: Kind;
    fn into_operand(self) -> Operand;
}

fn list(dtype: DType, values: impl ExactSizeIterator<Item = f64>) -> Operand {
    Operand::Attribute(Tensor::from_values(Type::new(dtype, &[values.len()]), values))
}

macro_rules! arguments {
    ($($ty:ty as $kind:ident: |$value:ident| $operand:expr;)*) => {$(
        impl Argument for $ty {
            const KIND: Kind = Kind::$kind;
            fn into_operand(self) -> Operand {
                let $value = self;
                $operand
            }
        }
    )*};
}

arguments! {
    Value as Value: |value| Operand::Value(value);
    Option<Value> as Value: |value| value.map_or(Operand::Absent, Operand::Value);
    &[Value] as Values: |values| Operand::Values(values.to_vec());
    isize as Int: |int| Operand::Attribute(Tensor::scalar(DType::Int32, int as f64));
    Option<isize> as Int: |int| int.map_or(Operand::Absent, Argument::into_operand);
    &[isize] as Ints: |ints| list(DType::Int32, ints.iter().map(|&int| int as f64));
    &[usize] as Ints: |ints| list(DType::Int32, ints.iter().map(|&int| int as f64));
    bool as Flag: |flag| Operand::Attribute(Tensor::scalar(DType::Bool, flag.into()));
    &[bool] as Flags: |flags| list(DType::Bool, flags.iter().map(|&flag| flag.into()));
    f32 as Real: |real| Operand::Attribute(Tensor::scalar(DType::Fp32, real.into()));
    &str as Text: |text| Operand::Attribute(Tensor::string(text));
    Tensor as Data: |tensor| Operand::Attribute(tensor);
    Option<Tensor> as Data: |tensor| tensor.map_or(Operand::Absent, Operand::Attribute);
    Option<bool> as Flag: |flag| flag.map_or(Operand::Absent, Argument::into_operand);
    Option<f32> as Real: |real| real.map_or(Operand::Absent, Argument::into_operand);
}

macro_rules! ops {
    ($(
        $(#[doc = $doc:literal])+
        $variant:ident $name:ident $(as $mil:literal)? ($($slot:ident: $ty:ty $(= $presence:expr)?),*) $(-> $many:ty)? = $semantics:expr;
    )*) => {
        /// An opcode.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Op {
            $($(#[doc = $doc])+ $variant,)*
        }

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$variant),*];

            pub fn schema(self) -> &'static Schema {
                match self {$(
                    Op::$variant => const { &Schema {
                        name: ops!(@first $($mil,)? stringify!($name)),
                        doc: concat!($($doc),+),
                        slots: &[$(Slot {
                            name: stringify!($slot),
                            kind: <$ty as Argument>::KIND,
                            presence: ops!(@first $($presence,)? Presence::Required),
                        }),*],
                        semantics: $semantics,
                    } },
                )*}
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|op| op.name() == name)
            }
        }

        #[allow(clippy::too_many_arguments, reason = "the operands are MIL's")]
        impl Builder {$(
            $(#[doc = $doc])+
            pub fn $name(&mut self, $($slot: $ty),*) -> Result<ops!(@type $($many,)? Value)> {
                let results = self.apply(Op::$variant, vec![$($slot.into_operand()),*])?;
                Ok(ops!(@results results $($many)?))
            }
        )*}
    };
    (@first $first:expr $(, $rest:expr)?) => { $first };
    (@type $first:ty $(, $rest:ty)?) => { $first };
    (@results $results:ident) => { $results[0] };
    (@results $results:ident $many:ty) => { $results.into_vec() };
}

pub(super) use ops;
